#include "double/hiprtc/compiler.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <numeric>

#include "double/library.h"

namespace standin {
namespace {

using Words = std::vector<std::string>;

Words operator+(Words words, const Words& more) {
    words.insert(words.end(), more.begin(), more.end());
    return words;
}

std::string read_file(const std::string& path) {
    std::ifstream file(path);
    return {std::istreambuf_iterator<char>(file), {}};
}

// Runs in an environment of its own, since tests do odd things to the program's.
bool run_compiler(const Words& arguments, const std::string& log) {
    const std::string compiler = STANDIN_COMPILER;
    std::string path = "PATH=" + compiler.substr(0, compiler.rfind('/')) + ":/usr/bin:/bin";
    char* environment[] = {path.data(), nullptr};
    Words words = Words{compiler} + arguments;
    std::vector<char*> argv;
    for (std::string& word : words) argv.push_back(word.data());
    argv.push_back(nullptr);

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(),
                                     O_WRONLY | O_CREAT | O_TRUNC, 0666);
    pid_t child;
    const int error = posix_spawn(&child, argv[0], &actions, nullptr, argv.data(), environment);
    posix_spawn_file_actions_destroy(&actions);
    if (error) return false;
    int status = -1;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
    return status == 0;
}

size_t closing_parenthesis(const std::string& text, size_t open) {
    int depth = 0;
    for (size_t at = open; at < text.size(); ++at) {
        depth += (text[at] == '(') - (text[at] == ')');
        if (depth == 0) return at;
    }
    return text.size();
}

std::string word_before(const std::string& text, size_t end) {
    while (end > 0 && std::isspace(text[end - 1])) --end;
    size_t start = end;
    while (start > 0 && (std::isalnum(text[start - 1]) || text[start - 1] == '_')) --start;
    return text.substr(start, end - start);
}

// The named namespaces that are open at `end`, as in `a::b::`.
std::string scope_at(const std::string& text, size_t end) {
    Words open;
    for (size_t at = 0; at < end; ++at) {
        if (text[at] == '}' && !open.empty()) open.pop_back();
        if (text[at] != '{') continue;
        const std::string name = word_before(text, at);
        const bool is_namespace = word_before(text, text.rfind(name, at)) == "namespace";
        open.push_back(is_namespace && !name.empty() ? name + "::" : "");
    }
    return std::accumulate(open.begin(), open.end(), std::string());
}

// Writes a `KernelInfo` for each `extern "C"` kernel of a preprocessed source. Any other has a
// mangled name on a GPU, and so is not found there either.
std::string describe_kernels(const std::string& text) {
    std::string code;
    for (size_t at = 0; (at = text.find("__global__", at)) != text.npos; ++at) {
        const size_t start = text.find_last_of(";{}", at) + 1;
        std::string name, bounds;
        for (size_t open = text.find('(', start); name.empty() && open != text.npos;) {
            const size_t close = closing_parenthesis(text, open);
            const std::string word = word_before(text, open);
            if (word == "__launch_bounds__") {
                bounds = ", " + text.substr(open + 1, close - open - 1);
            } else if (word != "__attribute__") {
                name = word;
            }
            open = text.find('(', close);
        }
        const std::string symbol = "standin_kernel_" + name + ' ';
        const bool unmangled = text.find("\"C\"", text.find_last_of(";}", at) + 1) < at;
        if (!unmangled || code.find(symbol) != code.npos) continue;
        name = scope_at(text, at) + name;
        code += format(
            "extern \"C\" [[gnu::visibility(\"default\")]] const standin::KernelInfo %s= "
            "standin::describe<%s>(%s%s);\n",
            symbol.c_str(), name.c_str(), name.c_str(), bounds.c_str());
    }
    return code;
}

// -O1, whatever was asked for: most kernels take longer to compile than to run.
Words code_generation_flags() {
    Words flags = {"-O1",
                   "-pipe",
                   "-shared",
                   "-fPIC",
                   "-fvisibility=hidden",
                   "-nostdlib",
                   "-fno-exceptions",
                   "-fno-rtti",
                   "-fno-math-errno",
                   "-fno-threadsafe-statics",
                   "-fsanitize=alignment,bounds",
                   "-fsanitize-undefined-trap-on-error",
                   "-Wno-psabi",
                   "-Werror=narrowing",
                   "-Werror=return-type",
                   "-Wl,--no-undefined"};
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        flags = flags + Words{"-mavx2", "-mfma", "-mf16c"};
    }
    return flags;
}

}  // namespace

Compiled compile(const std::string& name, const std::string& source, const Words& flags) {
    static const std::string& folder =
        *new std::string(folder_of(reinterpret_cast<void*>(&compile)));
    const Words common = flags + Words{"-nostdinc", "-xc++"};
    const Words all = common + code_generation_flags();
    std::string key = source;
    for (const std::string& flag : all) key += '\0' + flag;
    const std::string library =
        format("%s/kernels/%016zx.so", folder.c_str(), std::hash<std::string>{}(key));
    if (access(library.c_str(), R_OK) == 0) return {library, ""};

    const std::string stem = format("%s.%d", library.c_str(), gettid());
    const std::string input = stem + ".cc", output = stem + ".out", log = stem + ".log";
    std::ofstream(input) << "#line 1 \"" << name << "\"\n" << source << '\n';
    bool built = run_compiler(common + Words{"-E", "-P", input, "-o", output}, log);
    if (built) {
        std::ofstream(input, std::ios::app) << describe_kernels(read_file(output));
        built = run_compiler(all + Words{"-include", folder + "/prelude.h", input, "-o", output,
                                         "-lm", "-lc", "-lgcc"},
                             log);
    }
    built = built && std::rename(output.c_str(), library.c_str()) == 0;

    const Compiled result{built ? library : "", read_file(log)};
    for (const std::string& file : {input, output, log}) std::remove(file.c_str());
    return result;
}

}  // namespace standin
