//! Setting environment variables for the length of a call, for libraries that take settings in no other way.
//!
//! `setenv` may free the list that another thread's `getenv` is reading. So a changed copy takes the list's place in one
//! store, and neither is ever freed.

use std::ffi::{CString, c_char};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::Mutex;

/// Runs `work` with the variables that `choose` gives, which must be unset, and then removes them. The calls of several
/// threads take turns, so `choose` never sees those of another.
pub fn with_environment<T>(choose: impl FnOnce() -> Vec<(&'static str, String)>, work: impl FnOnce() -> T) -> T {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let entry = |(name, value)| Some(CString::new(format!("{name}={value}")).ok()?.into_raw());
    let ours: Vec<_> = choose().into_iter().filter_map(entry).collect();
    if ours.is_empty() {
        return work();
    }
    replace(|entries| entries.extend(&ours));
    let result = work();
    // Providers set variables of their own, which have to stay.
    replace(|entries| entries.retain(|entry| !ours.contains(entry)));
    result
}

fn replace(change: impl FnOnce(&mut Vec<*mut c_char>)) {
    unsafe extern "C" {
        static mut environ: *mut *mut c_char;
    }
    // SAFETY: `environ` is null or a list that ends in null, and POSIX lets a program replace it. Only a `setenv` of
    // another thread could change it meanwhile, which is unsound beside any C library that reads the environment.
    unsafe {
        let list = AtomicPtr::from_ptr(&raw mut environ);
        let old = list.load(Acquire);
        let at = |index| if old.is_null() { None } else { Some(old.add(index).read()).filter(|it| !it.is_null()) };
        let mut entries: Vec<_> = (0..).map_while(at).collect();
        change(&mut entries);
        entries.push(std::ptr::null_mut());
        list.store(entries.leak().as_mut_ptr(), Release);
    }
}

#[cfg(test)]
mod tests {
    use std::env::{var, vars_os};

    #[test]
    fn a_variable_lasts_for_the_call_and_the_others_stay() {
        let (name, path) = ("SET_FOR_ONE_CALL", var("PATH"));
        let inside = super::with_environment(|| vec![(name, "7".into())], || (var(name), var("PATH")));
        assert_eq!(inside, (Ok("7".into()), path.clone()));
        assert!(vars_os().all(|(other, _)| other != name) && var("PATH") == path);
    }
}
