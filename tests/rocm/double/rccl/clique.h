// Where the ranks that share a unique id meet: once to join, then for each collective. Safe from
// any thread.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>

#include "double/rccl/collective.h"
#include "runtime/queue.h"

namespace standin {

class Clique : public std::enable_shared_from_this<Clique> {
  public:
    static ncclUniqueId create();
    static std::shared_ptr<Clique> of(const ncclUniqueId& id);

    void join(int rank, int ranks, int device);
    // Refuses if the ranks cannot form a communicator.
    bool all_joined();

    // A rank's Nth collective meets the Nth of each other rank.
    void enqueue(int rank, const Collective& part, const Stream& stream);
    // Has the rank's collectives run, and says whether they have. Never blocks.
    bool drain(int rank);
    // Ends this rank's collectives, running or queued. The other ranks are not told.
    void abort(int rank);

  private:
    struct Member {
        int device;
        uint64_t issued = 0;
        std::optional<Point> latest = {};
        bool aborted = false;
    };

    struct Round {
        std::vector<Point> enqueued;
        std::map<int, Collective> running;  // By rank.
        bool wanted = false, done = false;
        std::string mismatch;
    };

    void run(int rank, const Collective& part, Round& round);
    void complete(Round& round);

    std::mutex mutex_;
    std::condition_variable changed_;
    size_t ranks_ = 0;
    std::map<int, Member> members_;
    bool deserted_ = false;                              // A rank left before all had joined.
    std::map<uint64_t, std::shared_ptr<Round>> rounds_;  // Those that a rank has yet to enqueue.
};

}  // namespace standin
