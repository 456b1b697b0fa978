// RCCL's calls, and the states of a non-blocking communicator.
#include "api/rccl.h"

#include <utility>

#include "double/library.h"
#include "double/rccl/clique.h"
#include "runtime/objects.h"

using namespace standin;

namespace {

using Kind = Collective::Kind;

std::mutex reason_mutex;
auto& last_reason = *new std::string;  // Of the process, as in RCCL.

void remember(const Refusal& refusal) {
    std::lock_guard lock(reason_mutex);
    if (!refusal.reason.empty()) last_reason = refusal.reason;
}

struct Communicator {
    static constexpr const char* kind = "RCCL communicator";
    static constexpr unsigned bad_handle = ncclInvalidArgument;

    std::shared_ptr<Clique> clique;
    int rank, ranks, device;
    void* buffers;

    std::mutex mutex;  // Guards the rest.
    // An error stays, and leaves only ncclCommAbort.
    ncclResult_t state = ncclSuccess;
    std::function<bool()> try_to_finish;  // The operation in progress.
    bool asked = false, connected = false, finalized = false;

    // The operation advances only when asked about, so a caller that does not ask is found out.
    void start(std::function<bool()> operation) {
        state = ncclInProgress;
        try_to_finish = std::move(operation);
        asked = false;
    }

    void advance() {
        // Never at the first time of asking, so that it takes a loop.
        if (state != ncclInProgress || !std::exchange(asked, true)) return;
        try {
            if (try_to_finish()) state = ncclSuccess;
        } catch (const Refusal& refusal) {
            complain("ncclCommGetAsyncError", refusal.reason);
            remember(refusal);
            state = ncclResult_t(refusal.status);
        }
    }

    void require_ready() const {
        require(state != ncclInProgress, ncclInvalidArgument,
                "Attempt to use communicator before the previous operation returned ncclSuccess");
        require(state == ncclSuccess, state, "the communicator has failed, and must be aborted");
    }
};

// `body` gives the status of a call that is not refused.
template <class Body>
ncclResult_t rccl_call(const char* name, const std::string& details, Body body,
                       OnFailure policy = OnFailure::skip) {
    ncclResult_t outcome = ncclSuccess;
    const ncclResult_t failure = call(name, details, ncclSystemError, policy, [&] {
        try {
            outcome = body();
        } catch (const Refusal& refusal) {
            remember(refusal);
            throw;
        }
    });
    return failure ? failure : outcome;
}

// A call that needs a ready communicator, and fails it if refused.
template <class Body>
ncclResult_t operate(const char* name, ncclComm_t handle, const std::string& details, Body body) {
    return rccl_call(name, format("comm=%p", handle) + details, [&] {
        const auto comm = lookup<Communicator>(handle);
        std::lock_guard lock(comm->mutex);
        try {
            comm->require_ready();
            require(!comm->finalized, ncclInvalidArgument, "the communicator was finalized");
            body(*comm);
        } catch (const Refusal& refusal) {
            comm->state = ncclResult_t(refusal.status);
            throw;
        }
        return comm->state;
    });
}

// Runs `body`, which uses HIP, and turns HIP's refusals into RCCL's.
template <class Body>
auto through_hip(Body body) {
    try {
        return body();
    } catch (const Refusal& refusal) {
        throw Refusal{ncclUnhandledCudaError, refusal.reason};
    }
}

ncclResult_t issue(const Collective& part, ncclComm_t handle, hipStream_t stream) {
    const std::string details = format(" stream=%p ", stream) + part.describe();
    return operate(part.name, handle, details, [&](Communicator& comm) {
        part.validate(comm.ranks);
        const Stream queue = through_hip([&] { return Stream::of(stream); });
        require(queue.device == comm.device, ncclUnhandledCudaError,
                "the communicator and the stream belong to different devices");
        const auto forbid_capture = [queue] {
            forbid_capturing(queue.queue.get(), ncclInvalidUsage,
                             "the double cannot capture a collective");
        };
        forbid_capture();
        if (part.count == 0) return;
        const auto enqueue = [=, &comm] {
            require(!stream || find_object(Stream::kind, stream), ncclUnhandledCudaError,
                    "the stream was destroyed while the collective was in progress");
            forbid_capture();
            through_hip([&] { comm.clique->enqueue(comm.rank, part, queue); });
            return true;
        };
        // The first one has to connect the ranks, which RCCL does in the background.
        if (!std::exchange(comm.connected, true)) return comm.start(enqueue);
        enqueue();
    });
}

void check_config(const ncclConfig_t* config) {
    const bool says = config && config->size >= offsetof(ncclConfig_t, blocking) + sizeof(int);
    require(!config || config->magic == 0xcafebeef, ncclInvalidArgument,
            "ncclConfig_t argument not initialized via NCCL_CONFIG_INITIALIZER");
    // RCCL ignores `blocking` in a config from before 2.14.
    require(says && config->version >= 21400 && config->blocking == 0, ncclInvalidArgument,
            "the double has only non-blocking communicators");
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t result) {
    log_line(__func__);
    switch (result) {
        case ncclSuccess:
            return "no error";
        case ncclUnhandledCudaError:
            return "unhandled cuda error";
        case ncclSystemError:
            return "unhandled system error";
        case ncclInternalError:
            return "internal error";
        case ncclInvalidArgument:
            return "invalid argument";
        case ncclInvalidUsage:
            return "invalid usage";
        case ncclRemoteError:
            return "remote process exited or there was a network error";
        case ncclInProgress:
            return "NCCL operation in progress";
    }
    return "unknown result code";
}

const char* ncclGetLastError(ncclComm_t) {
    log_line(__func__);
    thread_local std::string copy;
    std::lock_guard lock(reason_mutex);
    return (copy = last_reason).c_str();
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    return rccl_call(__func__, "", [&] {
        require(id, ncclInvalidArgument, "nowhere to put the result");
        *id = Clique::create();
        return ncclSuccess;
    });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
    if (handle) *handle = nullptr;
    const std::string details = format("device=%d rank=%d ranks=%d", current_device(), rank, ranks);
    return rccl_call(__func__, details, [&, name = __func__] {
        require(handle, ncclInvalidArgument, "nowhere to put the result");
        require(rank >= 0 && rank < ranks, ncclInvalidArgument, "Invalid rank requested");
        check_config(config);
        const auto comm = std::make_shared<Communicator>();
        comm->clique = Clique::of(id);
        comm->rank = rank;
        comm->ranks = ranks;
        comm->device = current_device();
        comm->buffers = hidden_allocate(4096, name, ncclUnhandledCudaError);
        try {
            comm->clique->join(rank, ranks, comm->device);
        } catch (const Refusal&) {
            hidden_free(comm->buffers, name, ncclUnhandledCudaError);
            throw;
        }
        comm->start([clique = comm->clique] { return clique->all_joined(); });
        publish(handle, comm);
        return ncclInProgress;
    });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
    try {
        require(state, ncclInvalidArgument, "nowhere to put the result");
        const auto comm = lookup<Communicator>(handle);
        std::lock_guard lock(comm->mutex);
        // What fails is the communicator, as when a peer is lost, and not the question.
        if (const unsigned injected = begin_poll(__func__, ncclRemoteError)) {
            comm->state = ncclResult_t(injected);
        }
        comm->advance();
        *state = comm->state;
        return ncclSuccess;
    } catch (const Refusal& refusal) {
        complain(__func__, refusal.reason);
        remember(refusal);
        return ncclResult_t(refusal.status);
    }
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
    if (!handle) return rccl_call(__func__, "", [] { return ncclSuccess; });
    return operate(__func__, handle, "", [](Communicator& comm) {
        comm.finalized = true;
        comm.start([&comm] { return comm.clique->drain(comm.rank); });
    });
}

// Both of these free device memory, and so wait for everything on the device.

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
    const auto body = [&, name = __func__] {
        if (!handle) return ncclSuccess;
        const auto comm = lookup<Communicator>(handle);
        {
            std::lock_guard lock(comm->mutex);
            comm->require_ready();
            retire<Communicator>(handle);
        }
        hidden_free(comm->buffers, name, ncclUnhandledCudaError);
        return ncclSuccess;
    };
    return rccl_call(__func__, format("comm=%p", handle), body, OnFailure::finish);
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
    const auto body = [&, name = __func__] {
        if (!handle) return ncclSuccess;
        const auto comm = retire<Communicator>(handle);
        comm->clique->abort(comm->rank);
        hidden_free(comm->buffers, name, ncclUnhandledCudaError);
        return ncclSuccess;
    };
    return rccl_call(__func__, format("comm=%p", handle), body, OnFailure::finish);
}

ncclResult_t ncclAllReduce(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, hipStream_t stream) {
    return issue({__func__, Kind::all_reduce, send, receive, count, type, op}, comm, stream);
}

ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclComm_t comm, hipStream_t stream) {
    return issue({__func__, Kind::all_gather, send, receive, count, type}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* send, void* receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, hipStream_t stream) {
    return issue({__func__, Kind::reduce_scatter, send, receive, count, type, op}, comm, stream);
}

ncclResult_t ncclBroadcast(const void* send, void* receive, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, hipStream_t stream) {
    return issue({__func__, Kind::broadcast, send, receive, count, type, ncclSum, root}, comm,
                 stream);
}
