// hiprtc's calls. Like the real library, they need no device.
#include "api/hiprtc.h"

#include <cstdlib>
#include <cstring>

#include "double/hiprtc/compiler.h"
#include "double/kernel/image.h"
#include "double/library.h"
#include "runtime/objects.h"
#include "runtime/target.h"

namespace standin {
namespace {

struct Program {
    static constexpr const char* kind = "program";
    static constexpr unsigned bad_handle = HIPRTC_ERROR_INVALID_INPUT;

    std::string source, name;
    std::string log = {}, code = {};
};

template <class Body>
hiprtcResult rtc_call(const char* name, const std::string& details, Body body,
                      OnFailure policy = OnFailure::skip) {
    return call(name, details, HIPRTC_ERROR_INTERNAL_ERROR, policy, body);
}

[[noreturn]] void reject(Program& program, const std::string& log) {
    program.log = log;
    throw Refusal{HIPRTC_ERROR_COMPILATION};
}

bool starts_with(const std::string& text, const char* prefix) {
    return text.rfind(prefix, 0) == 0;
}

bool includes_a_header(const std::string& source) {
    for (size_t at = 0; (at = source.find('#', at)) != source.npos; ++at) {
        const size_t word = source.find_first_not_of(" \t", at + 1);
        const size_t before = at ? source.find_last_not_of(" \t", at - 1) : source.npos;
        const bool starts_line = before == source.npos || source[before] == '\n';
        if (starts_line && word != source.npos && !source.compare(word, 7, "include")) return true;
    }
    return false;
}

std::vector<std::string> predefined_macros(const Processor& processor) {
    return {"-D__HIP__",
            "-D__HIPCC__",
            "-D__HIPCC_RTC__",
            "-D__HIP_DEVICE_COMPILE__",
            "-D__HIP_PLATFORM_AMD__",
            "-D__AMDGCN__",
            "-D__AMDGPU__",
            format("-D__%s__", processor.name),
            format("-D__GFX%d__", processor.major())};
}

// ROCM_STANDIN_EDIT=OLD=>NEW plants a fault in each source, for a test to show that it is noticed.
std::string edited(std::string source) {
    const char* setting = std::getenv("ROCM_STANDIN_EDIT");
    const std::string edit = setting ? setting : "";
    const size_t arrow = edit.find("=>");
    if (arrow == edit.npos) return source;
    const std::string from = edit.substr(0, arrow), to = edit.substr(arrow + 2);
    for (size_t at = 0; (at = source.find(from, at)) != source.npos; at += to.size()) {
        source.replace(at, from.size(), to);
    }
    return source;
}

void build(Program& program, const std::vector<std::string>& options) {
    program.log = program.code = "";
    std::optional<Target> target;
    std::vector<std::string> flags = {"-std=c++17"};
    for (const std::string& option : options) {
        if (starts_with(option, "--offload-arch=") || starts_with(option, "--gpu-architecture=")) {
            target = Target::parse(option.substr(option.find('=') + 1));
        } else if (starts_with(option, "-D") || starts_with(option, "-std=")) {
            flags.push_back(option);
        } else if (!starts_with(option, "-O")) {
            reject(program, "error: the double does not know the option '" + option + "'\n");
        }
    }
    // ROCm 7 leaves the log empty for these; ROCm 6 takes the process down with it.
    require(target && target->has_its_features(), HIPRTC_ERROR_COMPILATION,
            "--offload-arch is missing or unknown, or has a feature that the processor lacks");
    if (includes_a_header(program.source)) {
        reject(program, program.name + ": fatal error: #include: file not found\n");
    }

    for (const std::string& macro : predefined_macros(*target->processor)) flags.push_back(macro);
    const Compiled compiled = compile(program.name, edited(program.source), flags);
    if (compiled.library.empty()) reject(program, compiled.log);

    Image image{};
    std::memcpy(image.magic, Image::expected_magic, sizeof image.magic);
    target->id().copy(image.target, sizeof image.target - 1);
    compiled.library.copy(image.path, sizeof image.path - 1);
    program.code.assign(reinterpret_cast<const char*>(&image), sizeof image);
}

hiprtcResult get_size(const char* name, hiprtcProgram handle, std::string Program::*text,
                      size_t* bytes) {
    return rtc_call(name, "", [&] {
        require(bytes, HIPRTC_ERROR_INVALID_INPUT, "nowhere to put the result");
        *bytes = (*lookup<Program>(handle).*text).size();
    });
}

// Writes no terminating zero, and the size counts none.
hiprtcResult get_bytes(const char* name, hiprtcProgram handle, std::string Program::*text,
                       char* to) {
    return rtc_call(name, "", [&] {
        require(to, HIPRTC_ERROR_INVALID_INPUT, "nowhere to put the result");
        (*lookup<Program>(handle).*text).copy(to, std::string::npos);
    });
}

}  // namespace
}  // namespace standin

using namespace standin;

hiprtcResult hiprtcCreateProgram(hiprtcProgram* program, const char* source, const char* name,
                                 int header_count, const char* const*, const char* const*) {
    return rtc_call(__func__, "", [&] {
        require(source && *source, HIPRTC_ERROR_INVALID_INPUT, "the source is null or empty");
        require(header_count == 0, HIPRTC_ERROR_INVALID_INPUT, "the double takes no headers");
        publish(program, std::make_shared<Program>(Program{source, name ? name : "CompileSource"}));
    });
}

hiprtcResult hiprtcCompileProgram(hiprtcProgram program, int count, const char* const* options) {
    const bool valid = count == 0 || (count > 0 && options);
    const std::vector<std::string> words(options, options + (valid ? count : 0));
    std::string details = format("program=%p", program);
    for (const std::string& word : words) details += ' ' + word;
    return rtc_call(__func__, details, [&] {
        require(valid, HIPRTC_ERROR_INVALID_INPUT, "bad options");
        build(*lookup<Program>(program), words);
    });
}

hiprtcResult hiprtcDestroyProgram(hiprtcProgram* program) {
    return rtc_call(
        __func__, "", [&] { retire<Program>(program ? *program : nullptr); }, OnFailure::finish);
}

hiprtcResult hiprtcGetProgramLog(hiprtcProgram program, char* log) {
    return get_bytes(__func__, program, &Program::log, log);
}

hiprtcResult hiprtcGetProgramLogSize(hiprtcProgram program, size_t* bytes) {
    return get_size(__func__, program, &Program::log, bytes);
}

hiprtcResult hiprtcGetCode(hiprtcProgram program, char* code) {
    return get_bytes(__func__, program, &Program::code, code);
}

hiprtcResult hiprtcGetCodeSize(hiprtcProgram program, size_t* bytes) {
    return get_size(__func__, program, &Program::code, bytes);
}

const char* hiprtcGetErrorString(hiprtcResult result) {
    log_line(__func__);
    switch (result) {
        STANDIN_NAME(HIPRTC_SUCCESS);
        STANDIN_NAME(HIPRTC_ERROR_INVALID_INPUT);
        STANDIN_NAME(HIPRTC_ERROR_INVALID_PROGRAM);
        STANDIN_NAME(HIPRTC_ERROR_INVALID_OPTION);
        STANDIN_NAME(HIPRTC_ERROR_COMPILATION);
        STANDIN_NAME(HIPRTC_ERROR_INTERNAL_ERROR);
    }
    return "Invalid HIPRTC error code";
}
