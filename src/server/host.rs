//! Which model a name means, and when the engine may be given another.

use std::sync::{Arc, PoisonError, mpsc};

use axum::http::StatusCode;
use tokio::sync::{Mutex, RwLock, oneshot};

use super::worker::{Command, Current, Lease, Loaded};
use crate::{
    checkpoint::hub::{LocalModel, full_name, local_models},
    engine::Options,
    error::{Error, Result},
    model,
    question::Refusal,
};

pub enum Offer {
    /// Any name reaches it.
    One(LocalModel),
    /// Those in the hub's cache, and in these folders.
    Many(Vec<std::path::PathBuf>),
}

pub struct Host {
    pub offer: Offer,
    pub options: Options,
    pub current: Current,
    /// Each request reads it while it runs, and a switch writes it.
    pub uses: Arc<RwLock<()>>,
    /// Requests go in the order of their coming, so no model starves another.
    pub turn: Mutex<()>,
    pub commands: mpsc::Sender<Command>,
}

impl Offer {
    pub fn list(&self, options: &Options) -> Result<Vec<LocalModel>> {
        match self {
            Self::One(only) => Ok(vec![only.clone()]),
            Self::Many(folders) => local_models(folders, &options.hub(), model::is_known),
        }
    }
}

pub async fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Error::Interrupted)?
}

impl Host {
    pub fn loaded(&self) -> Option<Arc<Loaded>> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub async fn list(self: &Arc<Self>) -> Result<Vec<LocalModel>, Refusal> {
        let host = self.clone();
        in_background(move || Ok(host.offer.list(&host.options)?)).await
    }

    /// A name is only ever compared with those on offer, so it can be no path.
    pub async fn find(self: &Arc<Self>, name: Option<&str>) -> Result<LocalModel, Refusal> {
        if let Offer::One(only) = &self.offer {
            return Ok(only.clone());
        }
        let name =
            name.ok_or_else(|| Refusal::invalid("model", "is missing; GET /v1/models lists the names"))?;
        // ollama's clients add this.
        let is_meant = |own: &str| own == name || Some(own) == name.strip_suffix(":latest");
        if let Some(loaded) = self.loaded().filter(|loaded| is_meant(&loaded.local.name)) {
            return Ok(loaded.local.clone());
        }
        let all = self.list().await?;
        let names = || all.iter().map(|model| model.name.as_str());
        let full = match names().find(|own| is_meant(own)) {
            Some(own) => Some(own),
            None => full_name(name.strip_suffix(":latest").unwrap_or(name), names())?,
        };
        all.iter().find(|model| Some(model.name.as_str()) == full).cloned().ok_or_else(|| unknown(name))
    }

    /// If that model is the loaded one, once its requests have ended.
    pub async fn unload(self: &Arc<Self>, name: Option<&str>) -> Result<LocalModel, Refusal> {
        let local = self.find(name).await?;
        let _turn = self.turn.lock().await;
        if self.loaded().is_some_and(|loaded| loaded.local.name == local.name) {
            let alone = self.uses.clone().write_owned().await;
            self.commands.send(Command::Unload(alone)).map_err(|_| Error::Interrupted)?;
            // The worker lets go when it has done so.
            drop(self.uses.read().await);
        }
        Ok(local)
    }

    /// Waits until the model is loaded. It then stays so while the lease is held.
    pub async fn lease(self: &Arc<Self>, name: Option<&str>) -> Result<Lease, Refusal> {
        let local = self.find(name).await?;
        let _turn = self.turn.lock().await;
        let shared = self.uses.clone().read_owned().await;
        if let Some(loaded) = self.loaded().filter(|loaded| loaded.local.name == local.name) {
            return Ok(Lease { loaded, _use: Arc::new(shared) });
        }
        drop(shared);
        let alone = self.uses.clone().write_owned().await;
        let (reply, lease) = oneshot::channel();
        self.commands.send(Command::Load { local, alone, reply }).map_err(|_| Error::Interrupted)?;
        lease.await.map_err(|_| Error::Interrupted)?
    }
}

pub fn unknown(name: &str) -> Refusal {
    let message =
        format!("there is no model {name:.200}; GET /v1/models lists the names, and `sluice pull` adds one");
    Refusal::new(StatusCode::NOT_FOUND, "model_not_found", message)
}
