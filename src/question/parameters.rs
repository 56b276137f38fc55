//! Reads a request's body. Each parameter is used, known to change nothing, or refused by name.

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{Server, messages, refusal::Refusal};
use crate::engine::{Prompt, Request, Sampling};

const MAX_ALTERNATIVES: usize = 20;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
/// OpenAI's default for /v1/completions.
const TEXT_TOKENS: usize = 16;
const HARMLESS: [&str; 11] = [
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
    /// Those that the model may call.
    pub tools: Vec<Value>,
    pub most_calls: usize,
}

pub struct Question {
    pub request: Request,
    pub form: Form,
}

/// The parameters that are not read yet.
struct Parameters(Map<String, Value>);

impl Parameters {
    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Refusal> {
        let value = self.0.remove(name).unwrap_or_default();
        serde_json::from_value(value).map_err(|cause| Refusal::invalid(name, format!("is wrong: {cause}")))
    }

    fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Refusal> {
        self.take(name)?.ok_or_else(|| Refusal::invalid(name, "is missing"))
    }

    /// Clients use -1 for "none".
    fn count(&mut self, name: &str) -> Result<Option<Option<u64>>, Refusal> {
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

    /// Those that the model may call. It is shown no others.
    fn tools(&mut self, server: &Server) -> Result<Vec<Value>, Refusal> {
        let tools: Vec<Value> = self.take("tools")?.unwrap_or_default();
        match self.take("tool_choice")?.unwrap_or(json!("auto")).as_str() {
            Some("auto") => {}
            Some("none") => return Ok(Vec::new()),
            _ => {
                return Err(Refusal::unsupported(
                    "tool_choice",
                    "no call can be forced, so send \"auto\" or \"none\"",
                ));
            }
        }
        if tools.iter().any(|tool| tool["type"] != "function" || !tool["function"]["name"].is_string()) {
            return Err(Refusal::invalid("tools", "must be of the type \"function\", each with a name"));
        }
        if tools.iter().any(|tool| tool["function"]["strict"] == true) {
            return Err(Refusal::unsupported(
                "tools.function.strict",
                "arguments are not held to their schema",
            ));
        }
        if !tools.is_empty() && !server.model.tokenizer.template_reads("tools") {
            return Err(Refusal::unsupported("tools", "this model's chat template has no place for them"));
        }
        Ok(tools)
    }

    fn chat(&mut self, server: &Server, request: &mut Request, form: &mut Form) -> Result<(), Refusal> {
        request.prompt =
            Prompt::Chat(messages::read(self.require("messages")?, server.settings.system.as_deref())?);
        let variables = &mut request.template_variables;
        variables.extend(self.take::<Map<_, _>>("chat_template_kwargs")?.unwrap_or_default());
        if let Some(effort) = self.take::<String>("reasoning_effort")? {
            let (name, value) = match effort.as_str() {
                "none" => ("enable_thinking", false.into()),
                _ => ("reasoning_effort", effort.into()),
            };
            if !server.model.tokenizer.template_reads(name) && value != false {
                return Err(Refusal::unsupported(
                    "reasoning_effort",
                    "this model's chat template has no levels",
                ));
            }
            variables.insert(name.into(), value);
        }
        form.tools = self.tools(server)?;
        if !form.tools.is_empty() {
            variables.insert("tools".into(), form.tools.clone().into());
        }
        if self.take("parallel_tool_calls")? == Some(false) {
            form.most_calls = 1;
        }
        request.alternatives = match (self.take("logprobs")?, self.alternatives("top_logprobs")?) {
            (Some(true), count) => Some(count.unwrap_or(0)),
            (_, Some(1..)) => return Err(Refusal::invalid("top_logprobs", "needs `logprobs` to be true")),
            _ => None,
        };
        Ok(())
    }

    fn refuse_the_rest(self) -> Result<(), Refusal> {
        for (name, value) in self.0 {
            let neutral = match name.as_str() {
                _ if value.is_null() || HARMLESS.contains(&name.as_str()) => continue,
                "n" | "best_of" => json!(1),
                "frequency_penalty" => json!(0),
                "logit_bias" => json!({}),
                "echo" => json!(false),
                "suffix" => json!(""),
                "response_format" => json!({"type": "text"}),
                "modalities" => json!(["text"]),
                _ => return Err(Refusal::unsupported(&name, "leave it out")),
            };
            if value != neutral && !(value.is_number() && value.as_f64() == neutral.as_f64()) {
                return Err(Refusal::unsupported(&name, format!("leave it out, or send {neutral}")));
            }
        }
        Ok(())
    }
}

impl Question {
    pub fn read(endpoint: Endpoint, body: &[u8], server: &Server) -> Result<Self, Refusal> {
        let body = serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body));
        let mut given = Parameters(body.map_err(|cause| {
            Refusal::new(
                StatusCode::BAD_REQUEST,
                "invalid_json",
                format!("the body is no JSON object: {cause}"),
            )
        })?);
        let mut request = server.settings.usual.clone();
        let mut form = Form {
            endpoint,
            streams: given.take("stream")?.unwrap_or(false),
            streams_usage: given
                .take::<Value>("stream_options")?
                .is_some_and(|all| all["include_usage"] == true),
            has_logprobs: false,
            tools: Vec::new(),
            most_calls: usize::MAX,
        };
        if endpoint == Endpoint::Chat {
            given.chat(server, &mut request, &mut form)?;
        } else {
            (request.prompt, request.alternatives) =
                (Prompt::Raw(given.text()?), given.alternatives("logprobs")?);
            request.max_tokens.get_or_insert(TEXT_TOKENS);
        }
        if let Some(count) = given.count("max_completion_tokens")?.or(given.count("max_tokens")?) {
            request.max_tokens = count.map(|count| count as usize);
        }
        request.sampling = given.sampling(request.sampling)?;
        request.stop.extend(given.stops()?);
        request.ignore_eos = given.take("ignore_eos")?.unwrap_or(request.ignore_eos);
        given.refuse_the_rest()?;
        form.has_logprobs = request.alternatives.is_some();
        Ok(Self { request, form })
    }
}
