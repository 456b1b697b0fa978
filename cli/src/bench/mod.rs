//! `stream-executor bench`.

mod answer;
mod cases;
mod execute;
mod machine;
mod measure;
mod rows;
mod workload;

use clap::Args;
use serde_json::Value;
use stream_executor::{Error, Registry, Result};

use crate::options::Target;
use crate::{Report, progress};
use answer::Reference;
use cases::Size;
use machine::Machine;
use rows::Row;

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    target: Target,
    /// Run only the cases whose name contains this, as in conv/ or /f16
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// Which of the two sets of shapes to run [default: small on the CPU, else large]
    #[arg(long)]
    size: Option<Size>,
}

impl Bench {
    pub fn run(&self, registry: &Registry) -> Result<Report> {
        let device = self.target.open(registry, &[])?.with_options(self.target.options());
        let default_size = if device.platform() == "cpu" { Size::Small } else { Size::Large };
        let mut cases = cases::all(self.size.unwrap_or(default_size));
        cases.retain(|case| case.name.contains(self.filter.as_deref().unwrap_or_default()));
        if cases.is_empty() {
            let reason = "leaves no case to run; names look like gemm/square/f16";
            return Err(Error::argument("--filter", reason));
        }

        let reference = Reference::open()?;
        let mut rows = Vec::new();
        for (position, case) in cases.iter().enumerate() {
            progress::show(&format!("[{}/{}] {}", position + 1, cases.len(), case.name));
            rows.push(Row::new(case, measure::measure(case, &device, &reference)));
        }
        progress::show("");

        let machine = Machine::describe(registry, &device);
        let mut json = machine.json();
        json["cases"] = rows.iter().map(Row::json).collect::<Value>();
        let flags = self.target.flags();
        json["options"] = flags.as_slice().into();
        let options = if flags.is_empty() {
            String::new()
        } else {
            format!("options    {}\n", flags.join(" "))
        };
        Ok(Report {
            text: format!("{}{options}\n{}", machine.text(), rows::table(&rows)),
            json,
            failed: rows.iter().any(Row::has_failed),
        })
    }
}
