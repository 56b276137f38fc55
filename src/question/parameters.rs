//! Each parameter is used, known to change nothing, or named as unsupported.

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use super::{constraints, messages, refusal::Refusal};
use crate::{
    engine::{Model, Prompt, Request},
    sampling::Sampling,
    text::CONTINUE,
};

const MAX_ALTERNATIVES: usize = 20;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_ANSWERS: usize = 16;
const HARMLESS: &[&str] = &[
    "prompt_cache_options",
    "keep_alive",
    "verbosity",
    "id_slot",
    "n_keep",
    // These tune only samplers that must be off.
    "dry_base",
    "dry_allowed_length",
    "dry_penalty_last_n",
    "dry_sequence_breakers",
    "xtc_threshold",
    "mirostat_tau",
    "mirostat_eta",
    "dynatemp_exponent",
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "prediction",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "cache_prompt",
    "timings_per_token",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Chat,
    Text,
}

/// How the client wants its answer.
pub struct Form {
    pub endpoint: Endpoint,
    pub streams: bool,
    pub streams_usage: bool,
    pub has_logprobs: bool,
    pub most_calls: usize,
    pub answers: usize,
}

pub struct Question {
    pub request: Request,
    pub form: Form,
    /// Each parameter that would change the answer, and that nothing has read.
    pub unsupported: Vec<(String, Refusal)>,
}

/// What a request is read against.
#[derive(Clone, Copy)]
pub struct Defaults<'a> {
    pub model: &'a Model,
    /// What a request does not set.
    pub usual: &'a Request,
    /// For conversations that bring none.
    pub system: Option<&'a str>,
    /// It comes from the user's own file, and not from a client.
    pub is_trusted: bool,
}

/// The parameters that are not read yet.
struct Parameters(Map<String, Value>);

impl Parameters {
    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Refusal> {
        let value = self.0.shift_remove(name).unwrap_or_default();
        serde_json::from_value(value).map_err(|cause| Refusal::invalid(name, format!("is wrong: {cause}")))
    }

    fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Refusal> {
        self.take(name)?.ok_or_else(|| Refusal::invalid(name, "is missing"))
    }

    /// Clients use -1 for "none".
    fn count(&mut self, name: &str) -> Result<Option<Option<u64>>, Refusal> {
        // Sliders send 40.0.
        if let Some(whole) = self
            .0
            .get(name)
            .filter(|value| value.is_f64())
            .and_then(Value::as_f64)
            .filter(|count| count.fract() == 0.0)
        {
            self.0.insert(name.into(), (whole as i64).into());
        }
        match self.take::<i64>(name)? {
            Some(..-1) => Err(Refusal::invalid(name, "is negative")),
            count => Ok(count.map(|count| count.try_into().ok())),
        }
    }

    fn alternatives(&mut self, name: &str) -> Result<Option<usize>, Refusal> {
        match self.take(name)? {
            Some(count) if count > MAX_ALTERNATIVES => {
                Err(Refusal::invalid(name, format!("can be at most {MAX_ALTERNATIVES}")))
            }
            count => Ok(count),
        }
    }

    fn sampling(&mut self, usual: Sampling) -> Result<Sampling, Refusal> {
        let seed = self.take::<i128>("seed")?.filter(|&seed| seed != -1);
        let sampling = Sampling {
            temperature: self.take("temperature")?.or(usual.temperature),
            top_k: self
                .count("top_k")?
                .map(|count| count.unwrap_or(0).min(u32::MAX.into()) as u32)
                .or(usual.top_k),
            top_p: self.take("top_p")?.or(usual.top_p),
            min_p: self.take("min_p")?.or(usual.min_p),
            repeat_penalty: self
                .take("repeat_penalty")?
                .or(self.take("repetition_penalty")?)
                .or(usual.repeat_penalty),
            presence_penalty: self.take("presence_penalty")?.or(usual.presence_penalty),
            frequency_penalty: self.take("frequency_penalty")?.or(usual.frequency_penalty),
            repeat_last_n: match self.count("repeat_last_n")? {
                Some(count) => count.map(|count| count.min(u32::MAX.into()) as u32),
                None => usual.repeat_last_n,
            },
            seed: seed.map(|seed| seed as u64).or(usual.seed),
        };
        sampling.check()?;
        Ok(sampling)
    }

    fn stops(&mut self) -> Result<Vec<String>, Refusal> {
        if let Some(one @ Value::String(_)) = self.0.get_mut("stop") {
            *one = json!([one.take()]);
        }
        let stops: Vec<String> = self.take("stop")?.unwrap_or_default();
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            let limit = format!("can hold at most {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes");
            return Err(Refusal::invalid("stop", limit));
        }
        Ok(stops)
    }

    fn text(&mut self) -> Result<String, Refusal> {
        match &self.require("prompt")? {
            Value::String(text) => Ok(text.clone()),
            Value::Array(list) if let [Value::String(text)] = &list[..] => Ok(text.clone()),
            _ => Err(Refusal::invalid(
                "prompt",
                "must be one string; send each prompt in a request of its own",
            )),
        }
    }

    /// OpenAI's object, or llama.cpp's list of pairs, in which `false` bans a token.
    fn logit_bias(&mut self) -> Result<Vec<(u32, f32)>, Refusal> {
        let entry = |token: Option<u32>, bias: &Value| {
            let bias = if *bias == false { Some(-100.0) } else { bias.as_f64() };
            token.zip(bias.filter(|bias| bias.abs() <= 100.0).map(|bias| bias as f32))
        };
        let entries = match self.take("logit_bias")?.unwrap_or(json!({})) {
            Value::Object(all) => all.iter().map(|(token, bias)| entry(token.parse().ok(), bias)).collect(),
            Value::Array(all) => {
                all.iter().map(|pair| entry(u32::deserialize(&pair[0]).ok(), &pair[1])).collect()
            }
            _ => None,
        };
        entries.ok_or_else(|| Refusal::invalid("logit_bias", "must give token ids numbers from -100 to 100"))
    }

    fn chat(&mut self, defaults: Defaults, request: &mut Request, form: &mut Form) -> Result<(), Refusal> {
        let messages = messages::read(self.require("messages")?, defaults.system, defaults.is_trusted)?;
        request.prompt = Prompt::Chat(messages);
        let variables = &mut request.template_variables;
        variables.extend(self.take::<Map<_, _>>("chat_template_kwargs")?.unwrap_or_default());
        match (self.take(CONTINUE)?, self.take("add_generation_prompt")?) {
            (Some(true), Some(true)) => {
                return Err(Refusal::invalid(
                    CONTINUE,
                    "rules out `add_generation_prompt`; send that as false",
                ));
            }
            (Some(true), _) => _ = variables.insert(CONTINUE.into(), true.into()),
            (_, Some(opens_turn)) => _ = variables.insert("add_generation_prompt".into(), opens_turn.into()),
            _ => {}
        }
        if let Some(effort) = self.take::<String>("reasoning_effort")? {
            constraints::set_effort(&effort, &defaults.model.tokenizer, variables)?;
        }
        let mut tools = self.take("tools")?.unwrap_or_default();
        request.constraint.calls =
            constraints::choose_tools(&mut tools, self.take("tool_choice")?, &defaults.model.tokenizer)?;
        if !tools.is_empty() {
            variables.insert("tools".into(), tools.into());
        }
        if self.take("parallel_tool_calls")? == Some(false) {
            form.most_calls = 1;
            request.constraint.allows_one_call_only = true;
        }
        request.alternatives = match (self.take("logprobs")?, self.alternatives("top_logprobs")?) {
            (Some(true), count) => Some(count.unwrap_or(0)),
            (_, Some(1..)) => return Err(Refusal::invalid("top_logprobs", "needs `logprobs` to be true")),
            _ => None,
        };
        Ok(())
    }

    fn unsupported(self) -> Vec<(String, Refusal)> {
        let refusal = |name: &str, value: &Value| {
            let neutral = match name {
                _ if value.is_null() || HARMLESS.contains(&name) => return None,
                "best_of" | "typical_p" | "tfs_z" | "length_penalty" => json!(1),
                "dry_multiplier" | "xtc_probability" | "mirostat" | "dynatemp_range" | "top_a"
                | "min_tokens" | "min_keep" | "n_probs" | "top_logprobs" => json!(0),
                "top_n_sigma" => json!(-1),
                "echo" | "background" | "penalize_newline" => json!(false),
                "suffix" | "grammar" => json!(""),
                "functions" => json!([]),
                "reasoning_format" => json!("auto"),
                "modalities" => json!(["text"]),
                _ => return Some(Refusal::unsupported(name, "leave it out")),
            };
            let is_neutral = *value == neutral || value.is_number() && value.as_f64() == neutral.as_f64();
            (!is_neutral).then(|| Refusal::unsupported(name, format!("leave it out, or send {neutral}")))
        };
        self.0
            .into_iter()
            .filter_map(|(name, value)| refusal(&name, &value).map(|refusal| (name, refusal)))
            .collect()
    }
}

impl Question {
    pub fn read(endpoint: Endpoint, fields: Map<String, Value>, defaults: Defaults) -> Result<Self, Refusal> {
        let mut given = Parameters(fields);
        let mut request = Request { parts_reply: true, ..defaults.usual.clone() };
        let mut form = Form {
            endpoint,
            streams: given.take("stream")?.unwrap_or(false),
            streams_usage: given
                .take::<Value>("stream_options")?
                .is_some_and(|all| all["include_usage"] == true),
            has_logprobs: false,
            most_calls: usize::MAX,
            answers: 1,
        };
        if endpoint == Endpoint::Chat {
            given.chat(defaults, &mut request, &mut form)?;
        } else {
            request.prompt = Prompt::Raw(given.text()?);
            request.alternatives = given.alternatives("logprobs")?;
        }
        if let Some(count) = given.count("max_completion_tokens")?.or(given.count("max_tokens")?) {
            request.max_tokens = count.map(|count| count as usize);
        }
        request.sampling = given.sampling(request.sampling)?;
        request.logit_bias = given.logit_bias()?;
        if let Some(format) = given.take("response_format")? {
            request.constraint.schema = constraints::schema(format)?;
        }
        if let Some(schema) = given.take::<Value>("json_schema")? {
            request.constraint.schema = Some(schema);
        }
        form.answers = given.take("n")?.unwrap_or(1);
        if !(1..=MAX_ANSWERS).contains(&form.answers) {
            return Err(Refusal::invalid("n", format!("must be from 1 to {MAX_ANSWERS}")));
        }
        request.stop.extend(given.stops()?);
        request.ignore_eos = given.take("ignore_eos")?.unwrap_or(request.ignore_eos);
        form.has_logprobs = request.alternatives.is_some();
        Ok(Self { request, form, unsupported: given.unsupported() })
    }
}
