//! Faults in mid-run end in an error, never in wrong text, a panic or a hang.

use std::{
    fs,
    sync::atomic::Ordering,
    time::{Duration, SystemTime},
};

use safetensors::Dtype;
use tempfile::TempDir;

use super::*;
use crate::{Event, checkpoint::Tensors, plan::PageCache};

const SHARD: &str = "model-00002-of-00003.safetensors";

pub fn copy_of(name: &str) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
        fs::write(copy.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    copy
}

/// Does something as the `at`th report of progress arrives.
pub fn generate_with(
    engine: &mut Engine,
    request: &Request,
    at: usize,
    act: impl Fn(),
) -> crate::Result<Report> {
    let mut reports = 0;
    engine.generate(request, |event| {
        if let Event::Prompt(_) | Event::Pass(_) = event {
            if reports == at {
                act();
            }
            reports += 1;
        }
    })
}

#[test]
fn a_nan_in_any_kind_of_weight_is_an_error() {
    let gpu = open_gpu();
    let mut tried = 0;
    let mut missed = Vec::new();
    for name in ["qwen2", "llama-f16", "llama-nf4", "llama-int8", HYBRID] {
        let copy = copy_of(name);
        let request = request(copy.path(), 5, 1);
        for tensor in Tensors::open(copy.path()).unwrap().iter() {
            let nan: &[u8] = match tensor.dtype {
                Dtype::F32 => &f32::NAN.to_le_bytes(),
                Dtype::F16 | Dtype::BF16 => &[0xff, 0x7f],
                _ => continue,
            };
            // Unused, a repeat of another layer, or a table whose first entry no code may pick.
            if ["visual", "mtp.", "layers.1.", "quant_map"].iter().any(|part| tensor.name.contains(part)) {
                continue;
            }
            let count =
                if tensor.name.contains("embed") { tensor.span.bytes as usize / nan.len() } else { 1 };
            let path = tensor.span.source.path();
            let sound = fs::read(path).unwrap();
            let mut damaged = sound.clone();
            damaged[tensor.span.offset as usize..][..count * nan.len()].copy_from_slice(&nan.repeat(count));
            fs::write(path, damaged).unwrap();
            let outcome = load(&gpu, copy.path(), &undrafted()).generate(&request, |_| {});
            if !matches!(outcome, Err(Error::NonFiniteLogits)) {
                missed.push(format!("{name}: {}", tensor.name));
            }
            fs::write(path, sound).unwrap();
            tried += 1;
        }
    }
    assert!(tried > 60 && missed.is_empty(), "of {tried}, these gave an answer: {missed:#?}");
}

#[test]
fn a_lost_device_is_an_error_and_stays_one() {
    let folder = fixture("llama-f16");
    let request = request(&folder, 5, 4);
    let streamed =
        open_gpu().uploads().into_iter().map(|upload| (Options { upload: Some(upload), ..from_disk() }, 5));
    for (options, at) in streamed.chain([(undrafted(), 0)]) {
        let gpu = open_gpu();
        let mut engine = load(&gpu, &folder, &options);
        let first = generate_with(&mut engine, &request, at, || wgpu_of(&gpu).lose());
        for outcome in [first, engine.generate(&request, |_| {})] {
            assert!(matches!(outcome, Err(Error::Device(_))), "{outcome:?} with {options:?}");
        }
    }
}

#[test]
fn a_file_that_shrinks_or_is_rewritten_is_named() {
    let shrink: fn(fs::File) = |file| file.set_len(2000).unwrap();
    let rewrite: fn(fs::File) = |file| file.set_modified(SystemTime::now() + Duration::from_secs(5)).unwrap();
    let gpu = open_gpu();
    for upload in gpu.uploads() {
        for (change, page_cache) in
            [(shrink, PageCache::On), (shrink, PageCache::Off), (rewrite, PageCache::On)]
        {
            let copy = copy_of(FLOAT);
            let request = request(copy.path(), 5, 8);
            let mut engine =
                load(&gpu, copy.path(), &Options { upload: Some(upload), page_cache, ..from_disk() });
            let open = || fs::File::options().write(true).open(copy.path().join(SHARD)).unwrap();
            let first = generate_with(&mut engine, &request, 8, || change(open()));
            for outcome in [first, engine.generate(&request, |_| {})] {
                let message = outcome.unwrap_err().to_string();
                assert!(message.contains(SHARD) && message.contains("shrank or changed"), "{message}");
            }
        }
    }
}

/// A reader that has the old file open goes on with it, which is as good as an error.
#[cfg(unix)]
#[test]
fn weights_from_a_file_that_was_swapped_in_are_never_used() {
    let gpu = open_gpu();
    let copy = copy_of(FLOAT);
    let request = request(copy.path(), 5, 8);
    let path = copy.path().join(SHARD);
    let expected = run(&gpu, copy.path(), &from_disk(), &request);
    let swap = || {
        fs::write(copy.path().join("new"), vec![0; path.metadata().unwrap().len() as usize]).unwrap();
        fs::rename(copy.path().join("new"), &path).unwrap();
    };
    let sound = fs::read(&path).unwrap();
    match generate_with(&mut load(&gpu, copy.path(), &from_disk()), &request, 8, swap) {
        Ok(report) => assert_eq!(bits(&report), bits(&expected)),
        Err(error) => assert!(error.to_string().contains(SHARD), "{error}"),
    }
    fs::write(&path, sound).unwrap();
    fs::File::open(&path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    let mut engine = load(&gpu, copy.path(), &from_disk());
    swap();
    assert!(engine.generate(&request, |_| {}).unwrap_err().to_string().contains(SHARD));
}

#[test]
fn an_engine_gives_the_same_answer_after_an_interrupt_at_any_point() {
    let gpu = open_gpu();
    let folder = fixture(HYBRID);
    let request = request(&folder, 5, 3);
    let expected = bits(&run(&gpu, &folder, &undrafted(), &request));
    let mut settings = vec![undrafted(), Options { layers_per_batch: Some(1), ..from_disk() }];
    settings.push(with_vram(minimum(&gpu, &folder, &from_disk(), &request), &from_disk()));
    settings.extend(gpu.uploads().into_iter().map(|upload| Options {
        upload: Some(upload),
        ram_bytes: None,
        ..from_disk()
    }));
    for options in settings {
        let mut engine = load(&gpu, &folder, &options);
        let interrupt = |value| options.interrupt.store(value, Ordering::Relaxed);
        // Before anything is planned, while the tiers fill, and while decoding.
        for at in [None, Some(0), Some(3), Some(5), Some(8)] {
            interrupt(at.is_none());
            let outcome = generate_with(&mut engine, &request, at.unwrap_or(0), || interrupt(true));
            assert!(matches!(outcome, Err(Error::Interrupted)), "{outcome:?}");
        }
        interrupt(false);
        assert_eq!(bits(&engine.generate(&request, |_| {}).unwrap()), expected, "{options:?}");
    }
}
