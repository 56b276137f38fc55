//! The routes that tell of the models, and load none.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
};
use serde_json::{Value, json};

use super::{
    host::{Offer, in_background, unknown},
    intake::Intake,
    state::Server,
};
use crate::{checkpoint::hub::LocalModel, engine::Model, kv::disk::digest_of, question::Refusal};

/// Clients ask for the version to learn which of ollama's features they may use.
const OLLAMA_VERSION: &str = "0.12.0";

type Shared = State<Arc<Server>>;
type Answer = Result<Json<Value>, Refusal>;

fn description(server: &Server, local: &LocalModel) -> Value {
    let loaded = server.host.loaded().filter(|loaded| loaded.local.name == local.name);
    let context = loaded.map(|loaded| loaded.model.context).or(local.context);
    json!({"id": local.name, "object": "model", "created": server.started, "owned_by": "sluice", "max_model_len": context})
}

pub async fn models(State(server): Shared) -> Answer {
    let all = Value::from_iter(server.host.list().await?.iter().map(|local| description(&server, local)));
    Ok(Json(json!({"object": "list", "data": all})))
}

pub async fn model(State(server): Shared, Path(name): Path<String>) -> Answer {
    let local = server.host.find(Some(&name)).await?;
    let local = Some(local).filter(|local| local.name == name || matches!(server.host.offer, Offer::Many(_)));
    Ok(Json(description(&server, &local.ok_or_else(|| unknown(&name))?)))
}

/// Its digest names the entry, and is not of the weights.
fn tag(local: &LocalModel) -> Value {
    let LocalModel { name, bytes, modified, .. } = local;
    json!({
        "name": name, "model": name, "size": bytes,
        "modified_at": jiff::Timestamp::try_from(*modified).unwrap_or_default().to_string(),
        "digest": String::from_iter(digest_of(&(name, bytes, modified)).map(|byte| format!("{byte:02x}"))),
        "details": {"format": if local.is_gguf { "gguf" } else { "safetensors" }},
    })
}

pub async fn tags(State(server): Shared) -> Answer {
    Ok(Json(json!({"models": Value::from_iter(server.host.list().await?.iter().map(tag))})))
}

pub async fn running(State(server): Shared) -> Json<Value> {
    let entries = server.host.loaded().map(|loaded| {
        let mut entry = tag(&loaded.local);
        entry["size_vram"] = json!(loaded.placement.as_ref().map(|placement| placement.vram_bytes));
        entry["context_length"] = loaded.model.context.into();
        entry
    });
    Json(json!({"models": Value::from_iter(entries)}))
}

pub async fn version() -> Json<Value> {
    Json(json!({"version": OLLAMA_VERSION, "sluice_version": env!("CARGO_PKG_VERSION")}))
}

pub async fn show(intake: Intake) -> Answer {
    let host = intake.server.host.clone();
    let local = host.find(intake.model_name().or_else(|| intake.fields.0.get("name")?.as_str())).await?;
    in_background(move || {
        let _place = intake.place;
        let model = match host.loaded().filter(|loaded| loaded.local.name == local.name) {
            Some(loaded) => loaded.model.clone(),
            None => Arc::new(
                Model::locate(&local.address, &host.options)
                    .map_err(|error| Refusal::unloadable(&local.name, &error))?,
            ),
        };
        let family: String = model.config.require("model_type")?;
        let mut shown = tag(&local);
        shown["details"]["family"] = json!(family);
        shown["capabilities"] = model.capabilities().into();
        shown["model_info"] =
            json!({"general.architecture": family, format!("{family}.context_length"): model.context});
        Ok(Json(shown))
    })
    .await
}
