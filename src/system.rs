//! What the operating system says about cores, memory and folders.

use sysinfo::System;

/// In the cache folder.
pub const ADAPTERS_FOLDER: &str = "adapters";
pub const CHAT_HISTORY: &str = "chat-history";

/// Where this program keeps what it can make again.
pub fn cache_folder() -> Option<std::path::PathBuf> {
    std::env::var_os("SLUICE_CACHE").map(Into::into).or_else(|| Some(dirs::cache_dir()?.join("sluice")))
}

/// RAM that can be taken without swapping, within any container's limit.
pub fn available_memory() -> u64 {
    let Ok(mut system) = System::new() else { return 0 };
    system.refresh_memory();
    // A container's own `free` counts its file cache as used.
    let contained = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(contained.unwrap_or(u64::MAX))
}

/// The physical cores that this process may use, within its affinity and any container's quota.
pub fn usable_cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    System::physical_core_count().map_or(allowed, |cores| cores.clamp(1, allowed))
}

/// Beside a GPU, one core stays free for the readers, unless they have hyperthreads or the cores are few.
pub fn helping_cores() -> usize {
    let cores = usable_cores();
    let has_spare_threads = std::thread::available_parallelism().is_ok_and(|threads| threads.get() > cores);
    cores - usize::from(cores > 4 && !has_spare_threads)
}

pub fn processor_name() -> String {
    let name = System::new().ok().and_then(|mut system| {
        system.refresh_cpu_list(sysinfo::CpuRefreshKind::nothing());
        Some(system.cpus().first()?.brand().trim().to_owned())
    });
    name.filter(|name| !name.is_empty()).unwrap_or("CPU".into())
}

pub fn name() -> String {
    let name = System::long_os_version().ok().unwrap_or(std::env::consts::OS.into());
    format!("{name}, {}", std::env::consts::ARCH)
}

/// All the RAM that the operating system has.
pub fn total_memory() -> u64 {
    let Ok(mut system) = System::new() else { return u64::MAX };
    system.refresh_memory();
    system.total_memory()
}

/// All that this process has read, where the system counts it.
pub fn bytes_read() -> Option<u64> {
    #[cfg(target_os = "linux")]
    return proc_field("/proc/self/io", "rchar");
    #[cfg(not(target_os = "linux"))]
    None
}

/// A number from one of Linux's `name: value` files.
#[cfg(target_os = "linux")]
fn proc_field(file: &str, name: &str) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next()?.parse().ok()
}

/// The most RAM that this process has held. `getrusage` would count its parent's too.
#[cfg(target_os = "linux")]
pub fn peak_rss() -> u64 {
    proc_field("/proc/self/status", "VmHWM").unwrap_or(0) * 1024
}

/// The most RAM that this process has held.
#[cfg(all(unix, not(target_os = "linux")))]
pub fn peak_rss() -> u64 {
    // SAFETY: all zeros are a valid `rusage`, which the call fills.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    usage.ru_maxrss as u64 * if cfg!(target_vendor = "apple") { 1 } else { 1024 }
}

/// The most RAM that this process has held.
#[cfg(windows)]
pub fn peak_rss() -> u64 {
    use windows_sys::Win32::System::{ProcessStatus, Threading};

    let mut counters = ProcessStatus::PROCESS_MEMORY_COUNTERS::default();
    let size = size_of_val(&counters) as u32;
    // SAFETY: the call fills a structure of the size that it is told.
    unsafe { ProcessStatus::GetProcessMemoryInfo(Threading::GetCurrentProcess(), &mut counters, size) };
    counters.PeakWorkingSetSize as u64
}

/// glibc keeps what threads have freed, which after a model is a great deal.
pub fn return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes no pointer, and frees nothing that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}
