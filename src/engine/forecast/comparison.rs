//! A forecast for each of a repository's GGUF quantizations.

use serde::Serialize;

use super::{
    forecaster::Forecaster,
    report::{Forecast, Workload},
};
use crate::{
    checkpoint::{
        Tensors,
        hub::{Choices, Quantization},
    },
    engine::{model::Model, options::Options},
    error::{Error, Result},
};

/// Each header is some megabytes, and many round trips.
const HEADERS_AT_ONCE: usize = 8;

#[derive(Serialize)]
pub struct Comparison {
    /// The smallest first.
    pub quantizations: Vec<Entry>,
}

#[derive(Serialize)]
pub struct Entry {
    pub tag: String,
    #[serde(flatten)]
    pub forecast: Option<Forecast>,
    /// Why it would not run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// `None` unless the name leaves a choice among GGUF files open. `progress` hears the share that is done.
pub fn compare_quantizations(
    name: &str,
    options: &Options,
    workload: &Workload,
    progress: &mut dyn FnMut(f32),
) -> Result<Option<Comparison>> {
    let Some(Choices { repository, revision, all }) = Choices::of(name, &options.hub())? else {
        return Ok(None);
    };
    let options = &Options { revision, ..options.clone() };
    let forecaster = Forecaster::new(options, workload)?;
    let open = |one: &Quantization| Model::locate(&format!("{repository}:{}", one.parts[0]), options);
    // They are nearly always one model, whose vocabulary is then read once.
    let usual = open(&all[0]).or_else(|error| all[1..].iter().find_map(|one| open(one).ok()).ok_or(error))?;
    let mut quantizations = Vec::new();
    for group in all.chunks(HEADERS_AT_ONCE) {
        let headers: Vec<_> = std::thread::scope(|scope| {
            let reading =
                group.iter().map(|one| scope.spawn(|| Tensors::in_gguf(&usual.repository, &one.parts)));
            Vec::from_iter(reading)
                .into_iter()
                .map(|thread| thread.join().expect("no panic on input"))
                .collect()
        });
        for (one, tensors) in group.iter().zip(headers) {
            let outcome = tensors.and_then(|tensors| match forecaster.forecast(&usual, &tensors, false) {
                Err(Error::Checkpoint { .. }) => forecaster.forecast(&open(one)?, &tensors, false),
                outcome => outcome,
            });
            let (forecast, error) = match outcome {
                Ok(forecast) => (Some(forecast), None),
                Err(error @ (Error::Interrupted | Error::InvalidInput(_) | Error::PromptTooLong { .. })) => {
                    return Err(error);
                }
                Err(error) => (None, Some(error.to_string())),
            };
            quantizations.push(Entry { tag: one.tag.clone(), forecast, error });
            progress(quantizations.len() as f32 / all.len() as f32);
        }
    }
    quantizations
        .sort_by_key(|entry| entry.forecast.as_ref().map_or(u64::MAX, |forecast| forecast.download_bytes));
    Ok(Some(Comparison { quantizations }))
}
