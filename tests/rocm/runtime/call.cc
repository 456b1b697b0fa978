#include "runtime/call.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace standin {
namespace {

// $ROCM_STANDIN_FAIL, which is N or NAME[:K[:STATUS]].
struct Injection {
    char name[128] = "";  // Empty: every function counts.
    bool every_call = false;
    unsigned long ordinal = 0;  // From 1, so the default never comes up.
    unsigned status = 0;
};

unsigned long positive_number(const char* text) {
    char* end;
    const unsigned long number = std::strtoul(text, &end, 10);
    if (number == 0 || *end) {
        complain("ROCM_STANDIN_FAIL", format("expected a positive number, found \"%s\"", text));
        std::abort();
    }
    return number;
}

Injection read_injection() {
    Injection injection;
    const char* text = std::getenv("ROCM_STANDIN_FAIL");
    if (!text || !*text) return injection;
    if (*text >= '0' && *text <= '9') {
        injection.ordinal = positive_number(text);
        return injection;
    }
    char ordinal[32] = "1", status[32] = "";
    std::sscanf(text, "%127[^:]:%31[^:]:%31s", injection.name, ordinal, status);
    injection.every_call = std::strcmp(ordinal, "*") == 0;
    if (!injection.every_call) injection.ordinal = positive_number(ordinal);
    if (*status) injection.status = positive_number(status);
    return injection;
}

unsigned injected_status(const char* name, unsigned usual_failure, bool numbered) {
    static const Injection injection = read_injection();
    static std::atomic<unsigned long> counted{0};

    const bool counts = *injection.name ? std::strcmp(injection.name, name) == 0 : numbered;
    const bool fails = counts && (++counted == injection.ordinal || injection.every_call);
    return !fails ? 0 : injection.status ? injection.status : usual_failure;
}

int open_log() {
    const char* path = std::getenv("ROCM_STANDIN_LOG");
    if (!path || !*path) return -1;
    const int file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    // A test would take a missing log for proof that nothing was called.
    if (file < 0) {
        std::perror(path);
        std::abort();
    }
    return file;
}

}  // namespace

std::string format(const char* pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    char* text;
    if (vasprintf(&text, pattern, arguments) < 0) std::abort();
    va_end(arguments);
    std::string result = text;
    std::free(text);
    return result;
}

void log_line(const std::string& line) {
    static const int file = open_log();
    if (file < 0) return;
    const std::string text = line + '\n';
    if (write(file, text.data(), text.size()) < 0) std::abort();
}

void complain(const std::string& where, const std::string& why) {
    std::fprintf(stderr, "ROCm stand-in: %s: %s\n", where.c_str(), why.c_str());
}

unsigned begin_call(const char* name, const std::string& details, unsigned usual_failure) {
    const unsigned status = injected_status(name, usual_failure, true);
    std::string line = name;
    if (!details.empty()) line += ' ' + details;
    if (status) line += format(" INJECTED status=%u", status);
    log_line(line);
    return status;
}

unsigned begin_poll(const char* name, unsigned usual_failure) {
    const unsigned status = injected_status(name, usual_failure, false);
    if (status) log_line(format("%s INJECTED status=%u", name, status));
    return status;
}

}  // namespace standin
