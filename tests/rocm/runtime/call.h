// What every entry point of every stand-in has in common: a line in the log, a chance of an
// injected failure, and refusals that become the vendor's status.
#pragma once

#include <string>

namespace standin {

[[gnu::format(printf, 1, 2)]] std::string format(const char* pattern, ...);

// Appends a line to $ROCM_STANDIN_LOG, with one write.
void log_line(const std::string& line);

// Tells standard error about a misuse.
void complain(const std::string& where, const std::string& why);

// Ends a call with `status`. A misuse has a reason; an ordinary outcome such as "not ready" none.
struct Refusal {
    unsigned status;
    std::string reason = {};
};

inline void require(bool condition, unsigned status, const char* reason) {
    if (!condition) throw Refusal{status, reason};
}

// Logs a fallible call. Returns 0, or the status that $ROCM_STANDIN_FAIL has in store for it.
unsigned begin_call(const char* name, const std::string& details, unsigned usual_failure);

// The same for a call that is made in a loop, at no fixed rate. It can fail only by name, and is
// logged only then.
unsigned begin_poll(const char* name, unsigned usual_failure);

// Whether a call does its work although it is made to fail: destroying and waiting do.
enum class OnFailure { skip, finish };

template <class Status, class Body>
Status call(const char* name, const std::string& details, Status usual_failure, OnFailure policy,
            Body body) {
    const unsigned injected = begin_call(name, details, usual_failure);
    try {
        if (!injected || policy == OnFailure::finish) body();
    } catch (const Refusal& refusal) {
        if (!refusal.reason.empty()) complain(name, refusal.reason);
        if (!injected) return static_cast<Status>(refusal.status);
    }
    return static_cast<Status>(injected);
}

}  // namespace standin
