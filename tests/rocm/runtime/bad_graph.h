// A runtime that accepts a graph and then replays it wrongly, as $ROCM_STANDIN_BAD_GRAPH asks:
//
//   lose:N   the Nth piece of work that the process captures never runs
//   once:N   it runs only in the first replay
//   slow:N   it takes 600 ms longer
//   side     only work that is captured on the process's first capturing stream runs, and slowly,
//            so that a graph with branches is timed to be faster than one without
#pragma once

#include <functional>

#include "runtime/queue.h"

namespace standin {

// What a replay does for `work`, which is being captured on `stream`.
std::function<void()> as_replayed(const Stream& stream, std::function<void()> work);

}  // namespace standin
