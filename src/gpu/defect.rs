//! Faults that tests give to a handle of a sound device.

use std::sync::Arc;

use super::{Gpu, Variant, locked};

#[derive(Clone)]
pub enum Defect {
    /// The kernels for which this is true are not run, and nothing reports that.
    SkipsKernels(Arc<dyn Fn(&Variant) -> bool + Send + Sync>),
    /// Submissions with a dispatch are not run, and nothing reports that.
    DropsSubmissions,
    /// Every allocation in device memory fails.
    HasNoDeviceMemory,
    /// The handle reports the device as lost from its next poll on.
    IsLost,
}

impl Gpu {
    /// Gives this handle and its clones a defect, or mends it. [`Gpu::with_caps`] makes a handle that no other test has.
    pub(crate) fn set_defect(&self, defect: Option<Defect>) {
        *locked(&self.0.defect) = defect;
        locked(&self.0.passed_checks).clear();
    }

    pub(crate) fn defect(&self) -> Option<Defect> {
        locked(&self.0.defect).clone()
    }
}

mod tests {
    use pollster::block_on;

    use super::*;
    use crate::gpu::{Caps, Dispatch, Plan};
    use crate::testing::gpu;
    use crate::{Error, GpuOptions};

    /// Runs a kernel that adds 1 to a word, so many times, each in a submission of its own. Returns the word.
    fn count_to(gpu: &Gpu, times: usize) -> crate::Result<u32> {
        let word = gpu.buffer("the test", 4)?;
        let dispatch = Dispatch::new(Variant::new("device/count_pass"), |_: &()| [1; 3]).bind("passes", &word);
        let plan = Plan::compile(gpu, crate::kernels::library, vec![dispatch])?;
        let mut commands = gpu.commands().in_submissions_of(1);
        (0..times).for_each(|_| commands.run(&plan, &()));
        commands.submit();
        Ok(block_on(gpu.read(&word, 1))?[0])
    }

    #[test]
    fn work_that_is_silently_dropped_fails_the_next_download_and_all_later_ones() {
        let gpu = gpu().with_caps(gpu().caps());
        assert_eq!(count_to(&gpu, 3).unwrap(), 3);
        gpu.set_defect(Some(Defect::DropsSubmissions));
        assert!(count_to(&gpu, 1).unwrap_err().to_string().contains("did not run all of its work"));
        gpu.set_defect(None);
        gpu.clear_fault();
        assert!(matches!(gpu.check(), Err(Error::Device(_))));
    }

    #[test]
    fn an_integrated_gpu_whose_own_heap_is_full_goes_on_in_host_memory() {
        for unified_memory in [false, true] {
            let gpu = gpu().with_caps(Caps { unified_memory, ..gpu().caps() });
            gpu.set_defect(Some(Defect::HasNoDeviceMemory));
            match count_to(&gpu, 2) {
                Ok(count) => assert!(unified_memory && count == 2),
                Err(fault) => assert!(!unified_memory && matches!(fault, Error::OutOfMemory(_)), "{fault}"),
            }
        }
    }

    #[test]
    fn a_loss_that_nothing_has_reported_yet_is_an_error_and_no_panic() {
        let own = block_on(Gpu::open(&GpuOptions::default())).unwrap();
        // This handle does not hear of the loss, as one from `Gpu::from_device` does not.
        let unwatched = own.with_caps(own.caps());
        let word = own.buffer("the test", 4).unwrap();
        own.0.device.destroy();
        assert!(block_on(unwatched.read::<u32>(&word, 1)).is_err());
        assert!(block_on(own.finish()).is_err());
        own.clear_fault();
        assert!(own.check().unwrap_err().to_string().contains("lost"));
    }
}
