//! The app as a user drives it, without a display, on a tiny model.

mod chat;
mod desk;
mod files;
mod hub;
mod models;
mod reading;
