#include "double/rccl/clique.h"

#include <unistd.h>

#include <cstring>

#include "runtime/call.h"

namespace standin {
namespace {

std::mutex cliques_mutex;
// RCCL has no call that frees an id.
auto& cliques = *new std::map<std::string, std::shared_ptr<Clique>>;

std::string key_of(const ncclUniqueId& id) {
    return {id.internal, sizeof id.internal};
}

}  // namespace

ncclUniqueId Clique::create() {
    std::lock_guard lock(cliques_mutex);
    // It has zeros inside and its meaning at the end, so it only survives being copied whole.
    const uint64_t parts[] = {uint64_t(getpid()), ~cliques.size()};
    ncclUniqueId id{};
    std::memcpy(std::end(id.internal) - sizeof parts, parts, sizeof parts);
    cliques[key_of(id)] = std::make_shared<Clique>();
    return id;
}

std::shared_ptr<Clique> Clique::of(const ncclUniqueId& id) {
    std::lock_guard lock(cliques_mutex);
    const auto found = cliques.find(key_of(id));
    require(found != cliques.end(), ncclSystemError,
            "the id is not from ncclGetUniqueId in this process");
    return found->second;
}

void Clique::join(int rank, int ranks, int device) {
    std::lock_guard lock(mutex_);
    if (members_.empty()) ranks_ = ranks;
    require(ranks_ == size_t(ranks), ncclInvalidUsage, "the ranks disagree on their number");
    require(members_.emplace(rank, Member{device}).second, ncclInvalidUsage,
            "this rank has already joined with this id");
}

bool Clique::all_joined() {
    std::lock_guard lock(mutex_);
    if (members_.size() < ranks_ || deserted_) return false;
    std::map<int, int> rank_on;
    for (const auto& [rank, member] : members_) {
        if (rank_on.emplace(member.device, rank).second) continue;
        throw Refusal{ncclInvalidUsage,
                      format("Duplicate GPU detected : rank %d and rank %d both on device %d",
                             rank_on[member.device], rank, member.device)};
    }
    return true;
}

void Clique::enqueue(int rank, const Collective& part, const Stream& stream) {
    std::lock_guard lock(mutex_);
    Member& member = members_.at(rank);
    // RCCL keeps a communicator's collectives in order, whatever their streams.
    if (member.latest && member.latest->queue != stream.queue) stream.enqueue_wait(*member.latest);

    auto& slot = rounds_[member.issued];
    if (!slot) slot = std::make_shared<Round>();
    const auto round = slot;
    member.latest = stream.enqueue(
        part.name, [=, self = shared_from_this()] { self->run(rank, part, *round); });
    round->enqueued.push_back(*member.latest);
    if (round->wanted) hasten(*member.latest);
    if (round->enqueued.size() == ranks_) rounds_.erase(member.issued);
    ++member.issued;
}

void Clique::run(int rank, const Collective& part, Round& round) {
    std::unique_lock lock(mutex_);
    const Member& member = members_.at(rank);
    part.check_buffers(member.device, rank, ranks_);
    if (!member.aborted) {
        round.wanted = true;
        for (const Point& point : round.enqueued) hasten(point);
        round.running.emplace(rank, part);
        if (round.running.size() == ranks_) complete(round);
        changed_.wait(lock, [&] { return round.done || member.aborted; });
    }
    if (!round.done) {
        round.running.erase(rank);
        part.spoil_result(ranks_);
    }
    if (!round.mismatch.empty()) throw Fault{round.mismatch};
}

void Clique::complete(Round& round) {
    const auto text = [](const Collective& part) { return part.name + (' ' + part.describe()); };
    std::vector<Collective> parts;
    for (const auto& [rank, part] : round.running) {
        // It is on its way out.
        if (members_.at(rank).aborted) return;
        parts.push_back(part);
    }
    for (size_t rank = 1; rank < ranks_; ++rank) {
        if (text(parts[rank]) == text(parts[0])) continue;
        round.mismatch = format("rank 0 runs %s, but rank %zu runs %s", text(parts[0]).c_str(),
                                rank, text(parts[rank]).c_str());
    }
    if (round.mismatch.empty()) compute(parts);
    round.done = true;
    changed_.notify_all();
}

bool Clique::drain(int rank) {
    std::lock_guard lock(mutex_);
    const auto& latest = members_.at(rank).latest;
    if (!latest) return true;
    hasten(*latest);
    return poll(*latest) != hipErrorNotReady;
}

void Clique::abort(int rank) {
    std::lock_guard lock(mutex_);
    members_.at(rank).aborted = true;
    deserted_ |= members_.size() < ranks_;
    changed_.notify_all();
}

}  // namespace standin
