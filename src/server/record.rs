//! One line in the log for each request, and the totals that Prometheus reads. Neither holds any content.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use axum::http::StatusCode;

use crate::engine::Report;

/// As nginx logs a client that left.
const ABANDONED: u16 = 499;

#[derive(Clone, Copy, Default)]
struct Work {
    prompt_tokens: usize,
    cached_tokens: usize,
    answer_tokens: usize,
    prompt_seconds: f64,
    answer_seconds: f64,
}

#[derive(Default)]
struct Totals {
    requests: BTreeMap<(&'static str, u16), u64>,
    work: Work,
}

#[derive(Default)]
pub struct Metrics(Mutex<Totals>);

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Metrics {
    /// `gauges` are names, their meanings and their values.
    pub fn text(&self, gauges: &[(&str, &str, usize)]) -> String {
        let Totals { requests, work } = &*locked(&self.0);
        let heading = |name: &str, meaning: &str, kind: &str| {
            format!("# HELP sluice_{name} {meaning}\n# TYPE sluice_{name} {kind}\n")
        };
        let mut text = heading("requests_total", "Requests that have ended.", "counter");
        for ((route, status), count) in requests {
            text += &format!("sluice_requests_total{{route=\"{route}\",status=\"{status}\"}} {count}\n");
        }
        for (name, meaning, value) in [
            ("prompt_tokens_total", "Tokens in prompts.", work.prompt_tokens as f64),
            ("cached_tokens_total", "Those of them that were not computed again.", work.cached_tokens as f64),
            ("answer_tokens_total", "Tokens in answers.", work.answer_tokens as f64),
            ("prompt_seconds_total", "Each request's time to its first token.", work.prompt_seconds),
            ("answer_seconds_total", "Each request's time after that.", work.answer_seconds),
        ] {
            text += &format!("{}sluice_{name} {value}\n", heading(name, meaning, "counter"));
        }
        for (name, meaning, value) in gauges {
            text += &format!("{}sluice_{name} {value}\n", heading(name, meaning, "gauge"));
        }
        text
    }
}

/// It is written when its last holder lets go, which is when the answer has ended.
pub struct Record {
    metrics: Arc<Metrics>,
    /// As the router names it, so nothing in it is the client's.
    route: &'static str,
    start: Instant,
    outcome: Mutex<(u16, Work)>,
}

impl Record {
    pub fn new(metrics: Arc<Metrics>, route: &'static str) -> Self {
        Self { metrics, route, start: Instant::now(), outcome: Mutex::new((ABANDONED, Work::default())) }
    }

    pub fn set_status(&self, status: StatusCode) {
        locked(&self.outcome).0 = status.as_u16();
    }

    pub fn set_abandoned(&self) {
        locked(&self.outcome).0 = ABANDONED;
    }

    /// Several answers share their passes, and so their time.
    pub fn add_reports(&self, reports: &[Report]) {
        let work = &mut locked(&self.outcome).1;
        for report in reports {
            work.prompt_tokens += report.prompt_ids.len();
            work.cached_tokens += report.reused_prompt_tokens;
            work.answer_tokens += report.token_ids.len();
            work.prompt_seconds = work.prompt_seconds.max(report.first_token_seconds);
            work.answer_seconds = work
                .answer_seconds
                .max(report.total_seconds - report.load_seconds - report.first_token_seconds);
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let (status, own) = *locked(&self.outcome);
        let mut line = format!("{} {status} in {:.2} s", self.route, self.start.elapsed().as_secs_f64());
        let rate = |tokens: usize, seconds: f64| if seconds > 0.0 { tokens as f64 / seconds } else { 0.0 };
        if own.prompt_tokens > 0 {
            line += &format!(
                ": prompt {} tokens ({} cached) at {:.1}/s, answer {} tokens at {:.1}/s",
                own.prompt_tokens,
                own.cached_tokens,
                rate(own.prompt_tokens - own.cached_tokens, own.prompt_seconds),
                own.answer_tokens,
                rate(own.answer_tokens.saturating_sub(1), own.answer_seconds),
            );
        }
        tracing::info!("{line}");
        let Totals { requests, work } = &mut *locked(&self.metrics.0);
        *requests.entry((self.route, status)).or_default() += 1;
        work.prompt_tokens += own.prompt_tokens;
        work.cached_tokens += own.cached_tokens;
        work.answer_tokens += own.answer_tokens;
        work.prompt_seconds += own.prompt_seconds;
        work.answer_seconds += own.answer_seconds;
    }
}
