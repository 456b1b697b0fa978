// The code object that the double's hiprtc hands out: the name of a library in the kernel cache.
#pragma once

namespace standin {

struct Image {
    // With a zero inside, as in ELF, so that it does not survive being taken for a string.
    static constexpr char expected_magic[] = "\177HOST\0\1";

    char magic[sizeof expected_magic];
    char target[64];
    char path[4096];
};

}  // namespace standin
