//! The threads that share a kernel's tasks.
//!
//! Each has a run of the tasks, so that it reads memory in order, and then takes from the others' runs. A job
//! ends with its last task, so a thread that has lost its core delays no more than the task in its hands.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering::*},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crate::error::{Error, Result};

/// Longer than the gaps within a pass. After it a waiting thread offers its core to others.
const SPINS: u32 = 400;
/// Longer than the gap between two passes. After it an idle thread sleeps.
const WAKEFULNESS: Duration = Duration::from_millis(2);

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// In a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

#[derive(Default)]
struct Shared {
    /// For each thread, the next of its tasks in the low half and their end in the high half.
    runs: Vec<Padded<AtomicU64>>,
    job: AtomicPtr<Job<'static>>,
    jobs_begun: Padded<AtomicU64>,
    unfinished: Padded<AtomicUsize>,
    sleepers: AtomicUsize,
    has_panicked: AtomicBool,
    is_closing: AtomicBool,
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// Back ends share the pool, a job at a time.
    turn: Mutex<()>,
}

impl Pool {
    /// The caller is one of the threads.
    pub fn new(threads: usize) -> Result<Self> {
        let runs = (0..threads).map(|_| Padded::default()).collect();
        let shared = Arc::new(Shared { runs, ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new(), turn: Mutex::default() };
        for number in 1..threads {
            let shared = pool.shared.clone();
            let worker =
                thread::Builder::new().name(format!("compute {number}")).spawn(move || shared.serve(number));
            pool.workers.push(worker.map_err(|cause| {
                Error::InvalidInput(format!("cannot start {threads} threads ({cause}); lower --threads"))
            })?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.runs.len()
    }

    /// Calls `task` once for each number below `tasks`.
    pub fn run(&self, tasks: usize, task: Job) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(task);
        }
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let shared = &*self.shared;
        shared.job.store(std::ptr::from_ref(&task).cast_mut().cast(), Relaxed);
        shared.unfinished.0.store(tasks, Relaxed);
        let start_of = |thread: usize| (thread * tasks).div_ceil(self.threads()) as u64;
        for (thread, run) in shared.runs.iter().enumerate() {
            run.0.store(start_of(thread) | start_of(thread + 1) << 32, Release);
        }
        shared.jobs_begun.0.fetch_add(1, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
        shared.work(0);
        while !spin_until(|| shared.unfinished.0.load(Acquire) == 0) {
            thread::yield_now();
        }
        assert!(!shared.has_panicked.swap(false, Relaxed), "a kernel's task panicked");
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.is_closing.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            worker.join().ok();
        }
    }
}

fn spin_until(is_met: impl Fn() -> bool) -> bool {
    (0..SPINS).any(|_| {
        std::hint::spin_loop();
        is_met()
    })
}

impl Shared {
    fn serve(&self, thread: usize) {
        let mut seen = 0;
        loop {
            let has_news = || self.jobs_begun.0.load(SeqCst) != seen || self.is_closing.load(SeqCst);
            let mut idle_since = None;
            while !spin_until(has_news) {
                if idle_since.get_or_insert_with(Instant::now).elapsed() < WAKEFULNESS {
                    thread::yield_now();
                    continue;
                }
                self.sleepers.fetch_add(1, SeqCst);
                if !has_news() {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
            }
            if self.is_closing.load(SeqCst) {
                return;
            }
            seen = self.jobs_begun.0.load(SeqCst);
            self.work(thread);
        }
    }

    fn work(&self, thread: usize) {
        let mut done = 0;
        for run in self.runs[thread..].iter().chain(&self.runs[..thread]) {
            let take_next = |run: u64| ((run as u32) < (run >> 32) as u32).then_some(run + 1);
            while let Ok(taken) = run.0.fetch_update(Acquire, Relaxed, take_next) {
                // SAFETY: this task is unfinished until it is counted below, so `Pool::run` has not returned, and
                // the job that it stored before the runs is alive.
                let task = unsafe { *self.job.load(Relaxed) };
                if catch_unwind(AssertUnwindSafe(|| task(taken as u32 as usize))).is_err() {
                    self.has_panicked.store(true, Relaxed);
                }
                done += 1;
            }
        }
        self.unfinished.0.fetch_sub(done, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_runs_once_whether_the_threads_spin_or_sleep() {
        let pool = Pool::new(5).unwrap();
        for round in 0..3000 {
            let counts = Vec::from_iter((0..round % 23).map(|_| AtomicUsize::new(0)));
            pool.run(counts.len(), &|task| _ = counts[task].fetch_add(1, Relaxed));
            assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
            while round % 500 == 0 && pool.shared.sleepers.load(SeqCst) < 4 {
                thread::sleep(WAKEFULNESS);
            }
        }
    }
}
