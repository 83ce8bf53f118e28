//! The programs, run as users run them.
