//! The running process: its signals, its pipes and its memory.

use std::{io::Read, process::Child};

use crate::support::*;

/// A run that has printed the start of an answer, and has hundreds of slow passes to go.
fn answering(model: &std::path::Path) -> Child {
    // This prompt's answer starts with a character of one byte.
    let flags =
        ["--raw", "-p", "keeper o", "--ignore-eos", "--mode", "stream", "--ram", "0", "--read-limit", "1MB"];
    let mut child = run(model, &flags).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    child
}

#[test]
fn a_closed_standard_output_ends_the_run() {
    let mut child = answering(&fixture(SMALL));
    child.stdout = None;
    wait(child).assert_refused(1, &["cannot write to standard output"]);
}

#[test]
fn a_file_that_shrinks_ends_the_run_with_its_name() {
    let model = Scratch::of(SMALL);
    let child = answering(model.path());
    model.write("model.safetensors", "");
    let finished = wait(child);
    assert_eq!(finished.status, Some(1));
    assert!(finished.stderr.contains("model.safetensors: the file shrank"), "{finished:?}");
}

#[test]
fn five_hundred_more_passes_take_no_more_memory() {
    let prompt = case(SMALL, "raw-300").prompt;
    let peaks = |tokens| {
        let flags = [
            "--raw",
            "--json",
            "--ignore-eos",
            "-c",
            "1024",
            "--mode",
            "stream",
            "--ram",
            "64k",
            "--draft",
            "none",
        ];
        let report = run(&fixture(SMALL), &flags).args(["-n", tokens, "-p", &prompt]).finish().json();
        ["passes", "peak_vram_bytes", "peak_rss_bytes"].map(|name| report[name].as_u64().unwrap())
    };
    // The first run may also compile shaders that the driver then caches.
    let short = peaks("200");
    let long = peaks("700");
    assert_eq!((long[0] - short[0], long[1]), (500, short[1]));
    assert!(long[2] < short[2] + (8 << 20), "the peak rose from {} to {}", short[2], long[2]);
}

#[cfg(unix)]
mod ctrl_c {
    use std::{
        thread::sleep,
        time::{Duration, Instant},
    };

    use super::*;

    fn assert_interrupts(child: Child) {
        let start = Instant::now();
        // SAFETY: the child has not been waited for, so the id is still its own.
        assert_eq!(unsafe { libc::kill(child.id() as i32, libc::SIGINT) }, 0);
        let finished = wait(child);
        assert_eq!(finished.status, Some(130), "{finished:?}");
        assert!(start.elapsed() < Duration::from_secs(30));
    }

    #[test]
    fn ends_an_answer() {
        assert_interrupts(answering(&fixture(SMALL)));
    }

    #[test]
    fn ends_a_pass_that_would_take_hours_and_keeps_the_trace() {
        let folder = tempfile::tempdir().unwrap();
        let trace = folder.path().join("trace.json");
        let mut child =
            run(&fixture(SMALL), &["-p", "Hi", "--read-limit", "10", "--trace"]).arg(&trace).spawn().unwrap();
        // Progress is reported only between stages, so nothing says that the first has begun.
        while !trace.exists() && child.try_wait().unwrap().is_none() {
            sleep(Duration::from_millis(10));
        }
        sleep(Duration::from_secs(2));
        assert_interrupts(child);
        let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(trace).unwrap()).unwrap();
        assert!(trace["traceEvents"].is_array());
    }

    #[test]
    fn ends_the_wait_for_a_prompt() {
        let mut child = run(&fixture(SMALL), &[]).spawn().unwrap();
        // More than a pipe holds, so the write returns only once the process is reading.
        std::io::Write::write_all(child.stdin.as_mut().unwrap(), &vec![b'a'; 100_000]).unwrap();
        assert_interrupts(child);
    }
}
