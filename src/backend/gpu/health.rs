//! Turns wgpu's asynchronous faults into errors.

use std::{
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Once, OnceLock, PoisonError, RwLock, RwLockReadGuard},
};

use crate::{
    backend::window::Guard,
    error::{Error, Result},
};

thread_local! {
    /// A panic on this thread is about to become an error, and so is not to be printed.
    static ABSORBING: Cell<bool> = const { Cell::new(false) };
}

/// The first fault that the device reported. After one, no result can be trusted.
#[derive(Default)]
pub struct Health {
    fault: OnceLock<String>,
    /// wgpu frees a lost device's buffers, mapped or not, after its callback returns. Threads hold
    /// this while they write to mapped memory, and the callback waits for them.
    mapped_writers: RwLock<()>,
}

impl Health {
    pub fn watch(device: &wgpu::Device) -> Arc<Self> {
        let health = Arc::new(Self::default());
        let on_error = health.clone();
        device.on_uncaptured_error(Arc::new(move |error| on_error.fail(error.to_string())));
        let on_loss = health.clone();
        device.set_device_lost_callback(move |_, message| {
            on_loss.fail(format!("the device was lost ({message})"));
        });
        health
    }

    pub fn fail(&self, fault: String) {
        self.fault.get_or_init(|| fault.trim_end().to_owned());
        drop(self.mapped_writers.write());
    }

    /// Runs a call into wgpu that reports a lost device by panicking, and makes that the fault.
    pub fn absorb_panic<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        static HOOK: Once = Once::new();
        if !std::thread::panicking() {
            HOOK.call_once(|| {
                let usual = panic::take_hook();
                panic::set_hook(Box::new(move |panic| {
                    if !ABSORBING.get() {
                        usual(panic);
                    }
                }));
            });
        }
        ABSORBING.set(true);
        let outcome = panic::catch_unwind(AssertUnwindSafe(call));
        ABSORBING.set(false);
        if let Err(payload) = &outcome {
            let cause = payload.downcast_ref::<String>().and_then(|text| text.trim_end().lines().last());
            self.fail(format!(
                "the device stopped answering ({})",
                cause.unwrap_or("no reason given").trim()
            ));
        }
        outcome.ok()
    }

    pub fn check(&self) -> Result<()> {
        self.fault.get().map_or(Ok(()), |fault| Err(Error::Device(fault.clone())))
    }
}

impl Guard for Health {
    fn keep_mapped(&self) -> Result<RwLockReadGuard<'_, ()>> {
        let guard = self.mapped_writers.read().unwrap_or_else(PoisonError::into_inner);
        self.check().map(|()| guard)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_in_wgpu_becomes_the_fault() {
        let health = Health::default();
        let cause = String::from("Parent device is lost");
        assert_eq!(health.absorb_panic(|| 1), Some(1));
        assert!(health.check().is_ok());
        let outcome = health.absorb_panic(|| panic!("Error in Device::poll\n\nCaused by:\n  {cause}\n"));
        assert!(outcome.is_none() && !ABSORBING.get());
        assert!(health.check().unwrap_err().to_string().contains("(Parent device is lost)"));
    }
}
