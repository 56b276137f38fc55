//! Runs the repository's fixtures, whole tiny models, against the answers that transformers gave.

use std::{path::Path, time::Instant};

use serde::Deserialize;

use crate::{
    check::Checker,
    checkpoint::Config,
    engine::{Engine, Model, Options, Request},
    error::{Error, Result},
    media::Media,
    plan::Mode,
    text::Message,
};

/// In log-probability.
const TOLERANCE: f32 = 0.05;

#[derive(Deserialize)]
struct Answer {
    prompt: String,
    raw: bool,
    system: Option<String>,
    /// In the folder `pictures` beside the fixtures' own.
    #[serde(default)]
    files: Vec<String>,
    token_ids: Vec<u32>,
    logprobs: Vec<f32>,
}

#[derive(Clone, Copy)]
pub enum Setup {
    Resident,
    Streamed,
    /// Between a GPU and the CPU.
    Shared,
}

impl Setup {
    fn options(self, base: &Options) -> (&'static str, Options) {
        let (name, mode, cpu_share) = match self {
            Self::Resident => ("resident", Mode::Resident, None),
            Self::Streamed => ("streamed", Mode::Stream, None),
            Self::Shared => ("shared", Mode::Stream, Some(0.5)),
        };
        let ram_bytes = cpu_share.is_none().then_some(0);
        (name, Options { mode, ram_bytes, cpu_share, ..base.clone() })
    }
}

impl Checker<'_> {
    pub fn fixtures(&mut self, root: &Path, options: &Options, setups: &[Setup]) -> Result<()> {
        let entries = std::fs::read_dir(root).map_err(Error::io("read", root))?;
        let mut folders = Vec::from_iter(entries.flatten().map(|entry| entry.path()));
        folders.retain(|folder| folder.join("expected.json").is_file());
        folders.sort();
        if folders.is_empty() {
            return Err(Error::InvalidInput(format!(
                "{} has no fixtures; give the repository's tests/data/fixtures",
                root.display()
            )));
        }
        for folder in folders {
            for setup in setups {
                let (how, options) = setup.options(options);
                let outcome = self.fixture(&folder, &options);
                self.note(format!("{} {how}", folder.file_name().unwrap_or_default().display()), outcome)?;
            }
        }
        Ok(())
    }

    /// The largest error, as a share of what is allowed.
    fn fixture(&self, folder: &Path, options: &Options) -> Result<f64> {
        let mut answers: Vec<Answer> = Config::read(&folder.join("expected.json"))?.require("cases")?;
        answers
            .extend(Config::read(&folder.join("pictures.json"))?.get::<Vec<_>>("cases")?.unwrap_or_default());
        // A video would need ffmpeg, and runs no other kernel than an image does.
        answers.retain(|answer| !answer.files.iter().any(|file| file.ends_with(".mkv")));
        let model = Model::locate(&folder.to_string_lossy(), options)?;
        let mut engine = Engine::load(model, &self.harness.device, options, Instant::now())?;
        let mut worst = 0.0f32;
        for Answer { prompt, raw, system, files, token_ids, logprobs } in answers {
            let images =
                files.iter().map(|file| Media::image_file(&folder.join("../../pictures").join(file)));
            let question = Message::user(&prompt).with_media(images.collect::<Result<Vec<_>>>()?);
            let messages = system.iter().map(Message::system).chain([question]);
            let mut request = if raw { Request::raw(prompt) } else { Request::chat(messages.collect()) };
            request.max_tokens = Some(token_ids.len());
            request.ignore_eos = true;
            request.sampling.temperature = Some(0.0);
            let report = engine.generate(&request, |_| {})?;
            if report.token_ids != token_ids {
                return Err(Error::Device(format!(
                    "it gave {:?} where transformers gives {token_ids:?}",
                    report.token_ids
                )));
            }
            worst = report
                .logprobs
                .iter()
                .zip(logprobs)
                .map(|(found, expected)| (found - expected).abs())
                .fold(worst, f32::max);
        }
        Ok((worst / TOLERANCE).into())
    }
}
