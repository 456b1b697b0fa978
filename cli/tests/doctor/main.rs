//! `doctor` on made-up machines. Each code is triggered, and then narrowly missed.

mod advice;
mod capture;
mod devices;
mod libraries;
mod machine;
mod targets;
mod versions;
