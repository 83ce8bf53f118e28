//! Remembers the self-checks that a device has passed: in this process, and outside a browser on disk too.

#[cfg(not(target_arch = "wasm32"))]
use super::disk_cache;
use super::{Gpu, locked};

#[cfg(not(target_arch = "wasm32"))]
const CACHE_KIND: &str = "self-checks-1";

impl Gpu {
    /// Whether this device, with this driver, passed `check` when it was last run. `check` names all else that the
    /// result depends on.
    pub(crate) fn has_passed(&self, check: &str) -> bool {
        #[cfg(not(target_arch = "wasm32"))]
        if self.disk_key(check).and_then(|key| disk_cache::read(CACHE_KIND, key)).is_some_and(|it| it == b"passed") {
            return true;
        }
        locked(&self.0.passed_checks).contains(check)
    }

    pub(crate) fn note_verdict(&self, check: String, has_passed: bool) {
        #[cfg(not(target_arch = "wasm32"))]
        if let Some(key) = self.disk_key(&check) {
            disk_cache::write(CACHE_KIND, key, if has_passed { b"passed" } else { b"failed" });
        }
        let mut passed = locked(&self.0.passed_checks);
        if has_passed {
            passed.insert(check);
        } else {
            passed.remove(&check);
        }
    }

    /// Tests give defects to a sound device, so their verdicts stay off the disk.
    #[cfg(not(target_arch = "wasm32"))]
    fn disk_key<'a>(&'a self, check: &'a str) -> Option<[&'a str; 4]> {
        let summary = self.summary();
        (!cfg!(test)).then_some([&summary.name, &summary.backend, &summary.driver, check])
    }
}
