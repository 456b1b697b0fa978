// Cases for RCCL. No call of it blocks, so one thread can play all the ranks.
#include <chrono>
#include <cmath>
#include <cstring>
#include <thread>

#include "api/rccl.h"
#include "client/client.h"

using namespace std::chrono_literals;

namespace {

ncclResult_t state_of(ncclComm_t comm) {
    ncclResult_t state;
    OK(ncclCommGetAsyncError(comm, &state));
    return state;
}

ncclResult_t settle(ncclComm_t comm, ncclResult_t state = ncclInProgress) {
    while (state == ncclInProgress) state = state_of(comm);
    return state;
}

ncclUniqueId new_id() {
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    return id;
}

struct Rank {
    int device;
    ncclComm_t comm = nullptr;
    hipStream_t stream;

    Rank(const ncclUniqueId& id, int rank, int device) : device(device) {
        OK(hipSetDevice(device));
        stream = new_stream();
        ncclConfig_t config{20, 0xcafebeef, 21400, 0, {}};
        EXPECT(ncclCommInitRankConfig(&comm, 2, id, rank, &config) == ncclInProgress && comm);
    }

    float* hold(const Floats& values) const {
        OK(hipSetDevice(device));
        return upload(values, stream);
    }

    ncclResult_t sum(float* buffer, size_t count = 1) const {
        return ncclAllReduce(buffer, buffer, count, ncclFloat32, ncclSum, comm, stream);
    }
};

std::vector<Rank> two_ranks() {
    const ncclUniqueId id = new_id();
    const std::vector<Rank> ranks{{id, 0, 0}, {id, 1, 1}};
    for (const Rank& rank : ranks) OK(settle(rank.comm));
    return ranks;
}

// Reduces one element, given as its bits where C++ lacks the type.
template <class T>
T reduce(const std::vector<Rank>& ranks, ncclDataType_t type, ncclRedOp_t op, T first, T second) {
    float* buffer;
    for (const Rank& rank : ranks) {
        buffer = rank.hold({0, 0});
        const T* value = rank.device ? &second : &first;
        OK(hipMemcpyAsync(buffer, value, sizeof(T), hipMemcpyDefault, rank.stream));
        OK(settle(rank.comm, ncclAllReduce(buffer, buffer, 1, type, op, rank.comm, rank.stream)));
    }
    T result;
    OK(hipMemcpyAsync(&result, buffer, sizeof result, hipMemcpyDefault, ranks[1].stream));
    return result;
}

// Two bytes of pinned memory, which the stream sets before and after a sum.
volatile char* bracketed_sum(const Rank& rank, float* buffer) {
    void* marks;
    OK(hipHostMalloc(&marks, 2, 0));
    std::memset(marks, 0, 2);
    OK(hipMemsetAsync(marks, 1, 1, rank.stream));
    OK(settle(rank.comm, rank.sum(buffer)));
    OK(hipMemsetAsync(static_cast<char*>(marks) + 1, 1, 1, rank.stream));
    return static_cast<char*>(marks);
}

}  // namespace

CASE(collectives_move_data) {
    const auto ranks = two_ranks();
    std::vector<float*> buffers;
    for (const Rank& rank : ranks) {
        const auto& [at, comm, stream] = rank;
        const float x = at + 1;
        float* it = buffers.emplace_back(rank.hold({x, 10 * x, x, x, 3 * x, 4 * x, 0, 0}));
        OK(settle(comm, ncclReduceScatter(it, it + at, 1, ncclFloat32, ncclSum, comm, stream)));
        OK(ncclAllGather(it + 2 + at, it + 2, 1, ncclFloat32, comm, stream));
        OK(ncclBroadcast(at ? it + 4 : nullptr, it + 6, 2, ncclFloat32, 1, comm, stream));
    }
    EXPECT(download(buffers[0], 8, ranks[0].stream) == Floats({3, 10, 1, 2, 3, 4, 6, 8}));
    EXPECT(download(buffers[1], 8, ranks[1].stream) == Floats({2, 30, 1, 2, 6, 8, 6, 8}));
    EXPECT(ncclCommFinalize(ranks[0].comm) == ncclInProgress);
    OK(settle(ranks[0].comm));
    OK(ncclCommDestroy(ranks[0].comm));
}

CASE(reductions_have_types) {
    const auto ranks = two_ranks();
    EXPECT(reduce<uint8_t>(ranks, ncclUint8, ncclSum, 200, 100) == 44);
    EXPECT(reduce<int32_t>(ranks, ncclInt32, ncclAvg, -3, -4) == -3);
    EXPECT(reduce<int64_t>(ranks, ncclInt64, ncclMax, -1, 1l << 40) == 1l << 40);
    EXPECT(reduce<uint16_t>(ranks, ncclFloat16, ncclSum, 0x3c00, 0x4000) == 0x4200);
    EXPECT(reduce<uint16_t>(ranks, ncclBfloat16, ncclAvg, 0x3f80, 0x4000) == 0x3fc0);
    EXPECT(reduce<float>(ranks, ncclFloat32, ncclMax, NAN, 2) == 2);
    EXPECT(reduce<double>(ranks, ncclFloat64, ncclSum, 1, 1e-12) == 1 + 1e-12);
}

CASE(communicators_must_be_waited_for) {
    const ncclUniqueId id = new_id();
    const Rank first(id, 0, 0);
    for (int i = 0; i < 10; ++i) EXPECT(state_of(first.comm) == ncclInProgress);
    EXPECT(ncclCommDestroy(first.comm) == ncclInvalidArgument);
    const Rank second(id, 1, 1);
    OK(settle(first.comm));
    EXPECT(second.sum(second.hold({1})) == ncclInvalidArgument);
    EXPECT(state_of(second.comm) == ncclInvalidArgument);
    // Not on the stream yet, or this would wait for ever.
    EXPECT(first.sum(first.hold({1})) == ncclInProgress);
    OK(hipStreamSynchronize(first.stream));
}

CASE(ranks_need_a_device_each) {
    const ncclUniqueId id = new_id();
    for (const Rank& rank : {Rank(id, 0, 0), Rank(id, 1, 0)}) {
        EXPECT(settle(rank.comm) == ncclInvalidUsage);
        EXPECT(std::strstr(ncclGetLastError(rank.comm), "Duplicate GPU"));
        OK(ncclCommAbort(rank.comm));
    }
}

CASE(a_collective_waits_for_a_late_rank) {
    const auto ranks = two_ranks();
    float* buffer = ranks[0].hold({1});
    volatile char* marks = bracketed_sum(ranks[0], buffer);
    while (!marks[0]) std::this_thread::yield();
    std::this_thread::sleep_for(50ms);
    EXPECT(!marks[1]);
    // Nothing but the first rank waits for this.
    OK(settle(ranks[1].comm, ranks[1].sum(ranks[1].hold({2}))));
    while (!marks[1]) std::this_thread::yield();
    EXPECT(download(buffer, 1, ranks[0].stream)[0] == 3);
}

CASE(aborting_releases_one_rank) {
    const auto ranks = two_ranks();
    float* buffer = ranks[0].hold({1});
    volatile char* first = bracketed_sum(ranks[0], buffer);
    std::thread watchdog([&] {
        while (!first[0]) std::this_thread::yield();
        OK(ncclCommAbort(ranks[0].comm));
    });
    EXPECT(std::isnan(download(buffer, 1, ranks[0].stream)[0]) && first[1]);
    watchdog.join();

    volatile char* second = bracketed_sum(ranks[1], ranks[1].hold({2}));
    while (!second[0]) std::this_thread::yield();
    std::this_thread::sleep_for(50ms);
    EXPECT(!second[1]);
    OK(ncclCommAbort(ranks[1].comm));
    OK(hipStreamSynchronize(ranks[1].stream));
}

CASE(stray_collectives_fail_their_streams) {
    const auto ranks = two_ranks();
    for (const Rank& rank : ranks)
        OK(settle(rank.comm, rank.sum(rank.hold({1, 2}), 1 + rank.device)));
    for (const Rank& rank : ranks)
        EXPECT(hipStreamSynchronize(rank.stream) == hipErrorIllegalAddress);

    const Rank rank = two_ranks()[1];
    float* it = rank.hold({1, 2});
    OK(settle(rank.comm, ncclAllGather(it, it, 1, ncclFloat32, rank.comm, rank.stream)));
    EXPECT(hipStreamSynchronize(rank.stream) == hipErrorIllegalAddress);
}

// Prints each status, for the tests of injected failures.
CASE(poll_and_abort) {
    const Rank rank(new_id(), 0, 0);
    for (int i = 0; i < 3; ++i) std::printf("%u ", state_of(rank.comm));
    std::printf("%u;", ncclCommAbort(rank.comm));
}
