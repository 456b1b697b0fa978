// Compiles a kernel's source into a host library, with the compiler that built the double.
#pragma once

#include <string>
#include <vector>

namespace standin {

struct Compiled {
    std::string library;  // Its path in the cache; empty on a failure.
    std::string log;
};

// Any number of threads and processes may compile at once, the same source too.
Compiled compile(const std::string& name, const std::string& source,
                 const std::vector<std::string>& flags);

}  // namespace standin
