//! The cases. A name is the op or the subject, then what is special, then the first operand's type.
//!
//! On a GPU each case may cost a compile, so one case varies several things that are independent.

mod attention;
mod bundles;
#[cfg(test)]
mod coverage;
mod fft;
mod gemm;
mod indexing;
mod kernels;
mod large;
mod lifecycle;
mod map;
mod programs;
mod quantized;
mod rows;
mod sample;
mod streams;
mod window;

use std::panic::resume_unwind;
use std::thread;

use super::draft::Draft;
use super::trial::Trial;
use super::{Case, Verdict, failed};
use crate::{DType, Device};

const FLOATS: [DType; 4] = [DType::F16, DType::Bf16, DType::F32, DType::F64];
const NAN: f64 = f64::NAN;
const INFINITY: f64 = f64::INFINITY;
/// A length greater than the second and third axes of a GPU's grid can count.
const PAST_GRID: usize = 65_536 + 3;

pub(super) fn standard() -> Vec<Case> {
    let mut cases = Cases::default();
    // Copies come first, since every other case relies on them. The lifecycle cases come next,
    // since they can see a library's lazy set-up only before the library has been used.
    streams::add(&mut cases);
    lifecycle::add(&mut cases);
    for (name, draft) in drafts().0 {
        cases.add_program(name, draft, Trial::run);
    }
    cases.0
}

fn drafts() -> Drafts {
    let mut cases = Drafts::default();
    map::add(&mut cases);
    kernels::add(&mut cases);
    indexing::add(&mut cases);
    sample::add(&mut cases);
    gemm::add(&mut cases);
    quantized::add(&mut cases);
    window::add(&mut cases);
    rows::add(&mut cases);
    attention::add(&mut cases);
    fft::add(&mut cases);
    programs::add(&mut cases);
    bundles::add(&mut cases);
    cases
}

pub(super) fn large() -> Vec<Case> {
    large::cases(large::Size::FULL)
}

/// The cases whose program must give what the reference gives, with their names.
#[derive(Default)]
struct Drafts(Vec<(String, Draft)>);

impl Drafts {
    /// Adds a case. The type of its first operand is appended to its name.
    fn add(&mut self, name: &str, draft: Draft) {
        let name = draft.dtype().map_or(name.to_owned(), |dtype| format!("{name}/{dtype}"));
        self.0.push((name, draft));
    }
}

#[derive(Default)]
struct Cases(Vec<Case>);

impl Cases {
    /// Adds a case that hands the program of `draft` to `run`.
    fn add_program(&mut self, name: String, draft: Draft, run: fn(&Trial, &Device) -> Verdict) {
        let kinds = draft.kinds();
        let is_empty = draft.has_only_empty_results();
        let body = Box::new(move |device: &Device| run(&Trial::new(&draft)?, device));
        self.0.push(Case { name, kinds, is_empty, body });
    }

    /// Adds a case that needs no library.
    fn add_platform(&mut self, name: &str, body: fn(&Device) -> Verdict) {
        self.0.push(Case {
            name: name.to_owned(),
            kinds: Vec::new(),
            is_empty: false,
            body: Box::new(body),
        });
    }
}

/// Runs `work` on `count` threads at once, and gives the first verdict that is not a pass.
fn on_threads(count: usize, work: impl Fn(usize) -> Verdict + Sync) -> Verdict {
    thread::scope(|scope| {
        let work = &work;
        let spawn = |number| thread::Builder::new().spawn_scoped(scope, move || work(number));
        let threads: Vec<_> = (0..count).map(spawn).collect();
        for thread in threads {
            thread.map_err(failed)?.join().unwrap_or_else(|panic| resume_unwind(panic))?;
        }
        Ok(())
    })
}
