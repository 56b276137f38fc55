//! What needs the server's insides. The rest is tested through the binary.

use crate::engine::Request;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::*;
use crate::{engine::Options, size::MIB};

#[test]
fn health_and_requests_fail_once_the_device_is_lost() {
    let options = Options { device: Some("0".into()), ..Options::default() };
    let engine =
        Engine::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/fixtures/llama-f16"), &options)
            .unwrap();
    let gpu = engine.runtime().device.clone();
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", socket.local_addr().unwrap());
    let settings = Settings {
        unload_after: None,
        api_key: None,
        origins: Vec::new(),
        places: 2,
        max_body_bytes: MIB as usize,
        keep_alive: Duration::from_secs(60),
        patience: Duration::from_secs(60),
        system: None,
        usual: Request::raw(""),
    };
    let local = engine.model.as_local("model".into(), String::new());
    let own = options.clone();
    let server = std::thread::spawn(move || {
        let open = &|_: &_| Err(Error::Interrupted);
        serve(
            Models { offer: Offer::One(local.clone()), options: own, open, first: Some((local, engine)) },
            socket,
            settings,
        )
    });
    let client = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent();
    let statuses = || {
        let answer =
            client.post(format!("{address}/v1/completions")).send(r#"{"prompt": "a", "max_tokens": 2}"#);
        [client.get(format!("{address}/health")).call(), answer].map(|one| one.unwrap().status().as_u16())
    };
    assert_eq!(statuses(), [200, 200]);
    crate::backend::gpu::GpuDevice::of(&*gpu).unwrap().gpu.lose();
    assert_eq!(statuses(), [503, 503]);
    options.interrupt.store(true, Ordering::Relaxed);
    assert!(matches!(server.join().unwrap(), Err(Error::Interrupted)));
}
