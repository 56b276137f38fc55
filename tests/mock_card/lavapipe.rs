//! The real driver underneath.

use std::{
    collections::BTreeMap,
    ffi::{CStr, CString, c_void},
    sync::{LazyLock, RwLock},
};

use crate::settings;

type Function = unsafe extern "system" fn();

static FUNCTIONS: RwLock<BTreeMap<String, Function>> = RwLock::new(BTreeMap::new());

/// The loader closes a driver with each instance. Both libraries stay, so that the counts do.
unsafe fn open() -> *mut c_void {
    let mut this_library: libc::Dl_info = std::mem::zeroed();
    libc::dladdr(open as *const c_void, &mut this_library);
    libc::dlopen(this_library.dli_fname, libc::RTLD_NOW | libc::RTLD_NODELETE);
    let library = libc::dlopen(CString::new(&*settings::get().driver).unwrap().as_ptr(), libc::RTLD_NOW);
    assert!(!library.is_null(), "cannot open {}; install Mesa's Vulkan drivers", settings::get().driver);
    library
}

/// `F` must be the exported function's type.
pub unsafe fn symbol<F>(name: &CStr) -> F {
    static LIBRARY: LazyLock<usize> = LazyLock::new(|| unsafe { open() } as usize);
    let symbol = libc::dlsym(*LIBRARY as *mut c_void, name.as_ptr());
    assert!(!symbol.is_null(), "the driver has no {name:?}");
    std::mem::transmute_copy(&symbol)
}

pub fn keep(name: &str, function: Function) {
    FUNCTIONS.write().unwrap().insert(name.into(), function);
}

/// `F` must be the type of a function that was kept.
pub unsafe fn function<F>(name: &str) -> F {
    std::mem::transmute_copy(&FUNCTIONS.read().unwrap()[name])
}
