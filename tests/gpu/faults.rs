//! Fails each vendor call of a run in turn.

use stream_executor::Error;

use crate::programs::every_kind;
use crate::support::{assert_matches_cpu, compute, double, open};

#[test]
fn any_one_failure_gives_an_error_or_the_right_answer_and_leaks_nothing() {
    let (mut errors, mut recoveries) = (0, 0);
    for call in 1.. {
        // The second GPU is not the current one, so the calls that switch to it fail too.
        let machine = double("gfx90a,gfx90a")
            .env("ROCM_STANDIN_FAIL", &call.to_string())
            .through(&["timeout", "60"]);
        let run = machine.run(|| {
            match open("rocm:1")
                .map_err(Into::into)
                .and_then(|device| compute(&every_kind(), &device))
            {
                Ok(found) => assert_matches_cpu(&every_kind(), &found),
                Err(error) => {
                    assert!(!matches!(error.downcast_ref().unwrap(), Error::PluginPanicked { .. }));
                    eprintln!("the run failed: {error}");
                }
            }
        });
        let Some(run) = run else { return };
        let failed = run.messages.contains("the run failed");
        if !run.calls.contains("INJECTED") {
            assert!(!failed, "{}", run.messages);
            break;
        }
        *(if failed { &mut errors } else { &mut recoveries }) += 1;
    }
    println!("{errors} failures gave an error, and {recoveries} the right answer");
    assert!(errors > 100 && recoveries > 10);
}
