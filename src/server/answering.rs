//! The routes that need a model loaded: from a request's fields to the worker's order.

use std::sync::Arc;

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{
    apis::{Api, Fields, Heading, Writer, anthropic, embeddings, ollama, openai, responses},
    delivery::{Delivery, Manner},
    host::in_background,
    intake::Intake,
    state::{Server, Settings},
    worker::{Command, Lease, Loaded, News, Order},
};
use crate::{
    engine::{Encoded, Request},
    error::Error,
    question::{Defaults, Endpoint, Question, Refusal},
    text::Reply,
};

/// OpenAI's default for /v1/completions.
const TEXT_TOKENS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Task {
    Chat,
    Text,
    Embed,
    /// A chat that is only encoded.
    Count,
}

/// A request that is ready for the engine.
struct Prepared {
    order: Order,
    manner: Manner,
    /// Closed once the client has left, which drops this.
    news: UnboundedReceiver<(usize, News)>,
}

pub async fn answer(task: Task, mut intake: Intake) -> Result<Response, Refusal> {
    if intake.api == Api::Ollama && task != Task::Embed && ollama::is_empty(&intake.fields) {
        let (name, deed) = match ollama::asks_to_unload(&intake.fields) {
            true => (intake.server.host.unload(intake.model_name()).await?.name, "unload"),
            false => (intake.server.lease(intake.model_name()).await?.loaded.local.name.clone(), "load"),
        };
        return Ok(Json(ollama_transcript(Heading::new(&name), task, false).empty(deed)).into_response());
    }
    let Prepared { order, manner, news } = prepare(task, &mut intake).await?;
    let Intake { server, place, record, .. } = intake;
    let answers = order.prompts.iter().map(|_| (0, None)).collect();
    server.host.commands.send(Command::Answer(order)).map_err(|_| Error::Interrupted)?;
    Delivery {
        manner,
        news,
        keep_alive: server.settings.keep_alive,
        record,
        answers,
        is_over: false,
        _place: place,
    }
    .respond()
    .await
}

pub async fn count_tokens(mut intake: Intake) -> Result<Json<Value>, Refusal> {
    let Prepared { order, .. } = prepare(Task::Count, &mut intake).await?;
    Ok(Json(json!({"input_tokens": order.prompts[0].1.ids.len()})))
}

/// Takes llama.cpp's `content`, and vLLM's `prompt` or `messages`.
pub async fn tokenize(mut intake: Intake) -> Result<Json<Value>, Refusal> {
    let answer = |ids: &[u32]| Json(json!({"tokens": ids, "count": ids.len()}));
    if intake.fields.0.contains_key("messages") {
        return Ok(answer(&prepare(Task::Count, &mut intake).await?.order.prompts[0].1.ids));
    }
    let model = intake.server.lease(intake.model_name()).await?.loaded.model.clone();
    let Intake { mut fields, place, .. } = intake;
    let (Value::String(text), adds_start) = (match fields.take("content") {
        Value::Null => (fields.take("prompt"), fields.take("add_special_tokens") != false),
        text => (text, fields.take("add_special") == true),
    }) else {
        return Err(Refusal::invalid("content", "must be a string"));
    };
    in_background(move || {
        let _place = place;
        if let Some(counted) = model.tokenizer.count_beyond(&text, model.context as usize) {
            model.check_length(counted, false)?;
        }
        Ok(answer(&if adds_start {
            model.tokenizer.encode_raw(&text)
        } else {
            model.tokenizer.encode_piece(&text)
        }?))
    })
    .await
}

async fn prepare(task: Task, intake: &mut Intake) -> Result<Prepared, Refusal> {
    let lease = intake.server.lease(intake.model_name()).await?;
    let (sender, news) = unbounded_channel();
    let fields = Fields(std::mem::take(&mut intake.fields.0));
    let order = Order { prompts: Vec::new(), sender, lease, _place: intake.place.clone() };
    let (server, api) = (intake.server.clone(), intake.api);
    let (mut order, manner, answers) = in_background(move || {
        let mut order = order;
        heed(&order.sender)?;
        let (prompts, manner, answers) = read(&server, &order.lease, api, task, fields)?;
        order.prompts = prompts;
        Ok((order, manner, answers))
    })
    .await?;
    if !order.prompts[0].0.media().is_empty() {
        let turn = intake.server.picture_turn.clone().acquire_owned().await;
        order = in_background(move || {
            let _turn = turn;
            let (request, text) = order.prompts.remove(0);
            let prompt = order.lease.loaded.model.add_pictures(&request, text, &|| heed(&order.sender))?;
            order.prompts.push((request, prompt));
            Ok(order)
        })
        .await?;
    }
    for index in 1..answers as u64 {
        let (mut request, prompt) = order.prompts[0].clone();
        request.sampling.seed = request.sampling.seed.map(|seed| seed.wrapping_add(index));
        order.prompts.push((request, prompt));
    }
    Ok(Prepared { order, manner, news })
}

fn heed(client: &UnboundedSender<(usize, News)>) -> Result<(), Error> {
    if client.is_closed() { Err(Error::Interrupted) } else { Ok(()) }
}

/// The prompts without their pictures, how they are answered, and how many answers the first is to get.
type Read = (Vec<(Request, Encoded)>, Manner, usize);

fn read(server: &Server, lease: &Lease, api: Api, task: Task, mut fields: Fields) -> Result<Read, Refusal> {
    let Loaded { local, model, .. } = &*lease.loaded;
    let heading = Heading::new(&local.name);
    if task == Task::Embed {
        let (requests, writer) = embeddings::read(fields, model, heading, api)?;
        let prompts =
            requests.into_iter().map(|request| model.encode_text(&request).map(|prompt| (request, prompt)));
        return Ok((
            prompts.collect::<Result<_, _>>()?,
            Manner { api, writer: Box::new(writer), streams: false, most_calls: 0 },
            1,
        ));
    }
    let mut endpoint = if task == Task::Text { Endpoint::Text } else { Endpoint::Chat };
    let mut asked = None;
    match (api, task) {
        (Api::OpenAi, _) => {}
        (Api::Responses, _) => asked = Some(responses::translate(&mut fields)?),
        (Api::Anthropic, _) => anthropic::translate(&mut fields)?,
        (Api::Ollama, Task::Chat) => ollama::translate_chat(&mut fields)?,
        (Api::Ollama, _) => {
            endpoint = ollama::translate_generate(&mut fields, model.tokenizer.has_chat_template())?
        }
    }
    let Settings { usual, system, .. } = &server.settings;
    let max_tokens = usual.max_tokens.or((endpoint == Endpoint::Text).then_some(TEXT_TOKENS));
    let usual = &Request { max_tokens, is_only_counted: task == Task::Count, ..usual.clone() };
    let defaults = Defaults { model, usual, system: system.as_deref(), is_trusted: false };
    let Question { request, form, unsupported } = Question::read(endpoint, fields.0, defaults)?;
    if let Some((_, refusal)) = unsupported.into_iter().next() {
        return Err(refusal);
    }
    let (streams, most_calls, answers) = (form.streams, form.most_calls, form.answers);
    if api != Api::OpenAi && (answers > 1 || form.has_logprobs) {
        return Err(Refusal::unsupported(
            if answers > 1 { "n" } else { "logprobs" },
            "use /v1/chat/completions for it",
        ));
    }
    let prompt = model.encode_text(&request)?;
    let writer: Box<dyn Writer> = match (api, asked) {
        (_, Some(asked)) => Box::new(responses::Transcript::new(heading, asked, streams)),
        (Api::Anthropic, _) => Box::new(anthropic::Transcript::new(heading, prompt.ids.len(), streams)),
        (Api::Ollama, _) => Box::new(ollama_transcript(heading, task, streams)),
        _ => Box::new(openai::Transcript::new(heading, Arc::clone(model), form)),
    };
    Ok((vec![(request, prompt)], Manner { api, writer, streams, most_calls }, answers))
}

fn ollama_transcript(heading: Heading, task: Task, streams: bool) -> ollama::Transcript {
    ollama::Transcript { heading, is_chat: task == Task::Chat, streams, reply: Reply::default() }
}
