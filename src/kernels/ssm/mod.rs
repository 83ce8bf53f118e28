//! State space models: the selective scan of Mamba-2.

pub(super) mod mamba2;
