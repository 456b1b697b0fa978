// MIOpen 6 starts its compiler through `popen`, by paths that were fixed when it was built. This
// `popen` comes first, and sends those to the script beside it.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <string>

FILE* popen(const char* command, const char* mode) {
    std::string text = command;
    for (const char* prefix : {"/usr/bin/clang++-", "/build/reproducible-path/miopen-"}) {
        const size_t start = text.find(prefix);
        if (start == text.npos) continue;
        text.replace(start, text.find(' ', start) - start, "\"$ROCM_STANDIN_CLANG\"");
    }
    return reinterpret_cast<decltype(&popen)>(dlsym(RTLD_NEXT, "popen"))(text.c_str(), mode);
}
