//! The provider's options, which a session has among its own.

use std::time::Duration;

use stream_executor::{Error, Options, Result};
use stream_executor_onnx::SessionOptions;
use stream_executor_sdk::quoted;

/// What ONNX Runtime puts ahead of an option's name: the provider's, in lower case.
const PREFIX: &str = "ep.streamexecutorexecutionprovider.";

pub(crate) struct ProviderOptions {
    /// In place of the device that the provider was added for.
    pub device: Option<String>,
    pub device_options: Options,
    pub session_options: SessionOptions,
}

impl ProviderOptions {
    /// Reads ours among a session's `entries`.
    pub fn parse(entries: &[(String, String)]) -> Result<Self> {
        let mut device = None;
        let mut device_options = Options::default();
        let mut session_options = SessionOptions::default().update_in_place();
        for (key, value) in entries {
            let Some(name) = key.strip_prefix(PREFIX) else { continue };
            let subject = format!("the option {}", quoted(name));
            let invalid =
                |wanted| Error::argument(&subject, format!("is {}; give {wanted}", quoted(value)));
            let switch = || match &*value.to_lowercase() {
                "1" | "true" => Ok(true),
                "0" | "false" => Ok(false),
                _ => Err(invalid("1 or 0")),
            };
            match name {
                "device" => device = Some(value.clone()),
                "precision" => session_options = session_options.precision(value.parse()?),
                "tuning_budget" => {
                    let budget =
                        value.parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
                    device_options =
                        device_options.tuning_budget(budget.ok_or_else(|| invalid("seconds"))?);
                }
                "deterministic" => device_options = device_options.deterministic(switch()?),
                "winograd" => device_options = device_options.winograd(switch()?),
                "max_shapes" => {
                    session_options =
                        session_options.max_shapes(value.parse().map_err(|_| invalid("a count"))?);
                }
                // ONNX Runtime's Python package has already chosen a device by it.
                "device_id" => {}
                _ => {
                    let known =
                        "device, precision, tuning_budget, deterministic, winograd and max_shapes";
                    return Err(Error::argument(subject, format!("is unknown; there are {known}")));
                }
            }
        }
        Ok(Self { device, device_options, session_options })
    }
}
