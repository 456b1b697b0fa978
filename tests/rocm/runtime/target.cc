#include "runtime/target.h"

namespace standin {
namespace {

// clang-format off
constexpr Processor processors[] = {
    // name     family     sramecc xnack  integrated
    {"gfx803",  "gfx8",    false,  false, false},
    {"gfx900",  "gfx9",    false,  true,  false},
    {"gfx902",  "gfx9",    false,  true,  true},
    {"gfx906",  "gfx9",    true,   true,  false},
    {"gfx908",  "gfx908",  true,   true,  false},
    {"gfx90a",  "gfx90a",  true,   true,  false},
    {"gfx90c",  "gfx9",    false,  true,  true},
    {"gfx942",  "gfx9-4",  true,   true,  false},
    {"gfx950",  "gfx9-4",  true,   true,  false},
    {"gfx1010", "gfx10-1", false,  true,  false},
    {"gfx1011", "gfx10-1", false,  true,  false},
    {"gfx1012", "gfx10-1", false,  true,  false},
    {"gfx1030", "gfx10-3", false,  false, false},
    {"gfx1031", "gfx10-3", false,  false, false},
    {"gfx1032", "gfx10-3", false,  false, false},
    {"gfx1033", "gfx10-3", false,  false, true},
    {"gfx1034", "gfx10-3", false,  false, false},
    {"gfx1035", "gfx10-3", false,  false, true},
    {"gfx1036", "gfx10-3", false,  false, true},
    {"gfx1100", "gfx11",   false,  false, false},
    {"gfx1101", "gfx11",   false,  false, false},
    {"gfx1102", "gfx11",   false,  false, false},
    {"gfx1103", "gfx11",   false,  false, true},
    {"gfx1150", "gfx11",   false,  false, true},
    {"gfx1151", "gfx11",   false,  false, true},
    {"gfx1152", "gfx11",   false,  false, true},
    {"gfx1153", "gfx11",   false,  false, true},
    {"gfx1200", "gfx12",   false,  false, false},
    {"gfx1201", "gfx12",   false,  false, false},
};
// clang-format on

}  // namespace

std::optional<Target> Target::parse(const std::string& id) {
    size_t colon = id.find(':');
    Target target{nullptr};
    for (const Processor& processor : processors) {
        if (id.substr(0, colon) == processor.name) target.processor = &processor;
    }
    if (!target.processor) return std::nullopt;

    while (colon != id.npos) {
        const size_t start = colon + 1;
        colon = id.find(':', start);
        const std::string feature = id.substr(start, colon - start);
        if (!target.sramecc && (feature == "sramecc+" || feature == "sramecc-")) {
            target.sramecc = feature.back();
        } else if (!target.xnack && (feature == "xnack+" || feature == "xnack-")) {
            target.xnack = feature.back();
        } else {
            return std::nullopt;
        }
    }
    return target;
}

std::string Target::id() const {
    std::string id = processor->name;
    if (sramecc) id += std::string(":sramecc") + sramecc;
    if (xnack) id += std::string(":xnack") + xnack;
    return id;
}

bool Target::has_its_features() const {
    return (!sramecc || processor->has_sramecc) && (!xnack || processor->has_xnack);
}

bool Target::runs_on(const Target& device) const {
    const auto agree = [](char code, char mode) { return !code || !mode || code == mode; };
    return processor == device.processor && agree(sramecc, device.sramecc) &&
           agree(xnack, device.xnack);
}

}  // namespace standin
