// AMD's processors, and target ids such as `gfx90a:sramecc+:xnack-`.
#pragma once

#include <optional>
#include <string>

namespace standin {

struct Processor {
    const char* name;
    const char* family;  // Code for one member runs, more or less, on the others.
    bool has_sramecc, has_xnack, integrated;

    unsigned long version() const { return std::stoul(name + 3, nullptr, 16); }
    // The major version is decimal, and the two digits after it are hexadecimal.
    int major() const { return (version() >> 12) * 10 + (version() >> 8 & 0xf); }
    int minor() const { return version() >> 4 & 0xf; }
    int wave_size() const { return major() >= 10 ? 32 : 64; }
};

struct Target {
    const Processor* processor;
    char sramecc = 0, xnack = 0;  // '+', '-', or 0 for "either".

    // Accepts features that the processor lacks, as the runtime has been seen to report such ids.
    static std::optional<Target> parse(const std::string& id);

    std::string id() const;
    bool has_its_features() const;
    bool runs_on(const Target& device) const;
};

}  // namespace standin
