#include "double/rccl/collective.h"

#include <cmath>
#include <type_traits>

#include "double/library.h"
#include "double/numbers.h"

namespace standin {
namespace {

using Kind = Collective::Kind;

// Calls `visit` with a value of the type.
template <class Visit>
auto with_type(ncclDataType_t type, Visit visit) {
    switch (type) {
        case ncclUint8:
            return visit(uint8_t{});
        case ncclInt32:
            return visit(int32_t{});
        case ncclInt64:
            return visit(int64_t{});
        case ncclFloat16:
            return visit(Half{});
        case ncclFloat32:
            return visit(float{});
        case ncclFloat64:
            return visit(double{});
        case ncclBfloat16:
            return visit(BFloat16(0));
    }
    throw Refusal{ncclInvalidArgument, format("the double lacks type %u", type)};
}

size_t share_bytes(const Collective& part) {
    return part.count * with_type(part.type, [](auto value) { return sizeof value; });
}

size_t send_bytes(const Collective& part, int ranks) {
    return share_bytes(part) * (part.kind == Kind::reduce_scatter ? ranks : 1);
}

size_t receive_bytes(const Collective& part, int ranks) {
    return share_bytes(part) * (part.kind == Kind::all_gather ? ranks : 1);
}

// As on a ring, each step rounds to `T`. RCCL averages floats by scaling them first.
template <class T>
T reduce(const std::vector<Collective>& parts, size_t index) {
    const ncclRedOp_t op = parts[0].op;
    const int ranks = parts.size();
    const auto input = [&](int rank) { return static_cast<const T*>(parts[rank].send)[index]; };
    if constexpr (std::is_integral_v<T>) {
        T total = input(0);
        for (int rank = 1; rank < ranks; ++rank) {
            total = op == ncclMax ? std::max(total, input(rank)) : T(uint64_t(total) + input(rank));
        }
        return op == ncclAvg ? total / ranks : total;
    } else {
        using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;
        const auto round = [](Wide value) { return Wide(T(value)); };
        const Wide scale = op == ncclAvg ? round(Wide(1) / ranks) : 1;
        Wide total = round(Wide(input(0)) * scale);
        for (int rank = 1; rank < ranks; ++rank) {
            const Wide term = round(Wide(input(rank)) * scale);
            total = op == ncclMax ? std::fmax(total, term) : round(total + term);
        }
        return T(total);
    }
}

// The whole result, apart from the buffers, since they may be shared with the inputs.
std::string combine(const std::vector<Collective>& parts) {
    const Collective& first = parts[0];
    const auto sent_by = [](const Collective& part) {
        return std::string(static_cast<const char*>(part.send), share_bytes(part));
    };
    if (first.kind == Kind::broadcast) return sent_by(parts[first.root]);
    std::string result;
    if (first.kind == Kind::all_gather) {
        for (const Collective& part : parts) result += sent_by(part);
        return result;
    }
    result.resize(send_bytes(first, parts.size()));
    with_type(first.type, [&](auto value) {
        for (size_t i = 0; i < result.size() / sizeof value; ++i) {
            value = reduce<decltype(value)>(parts, i);
            std::memcpy(&result[i * sizeof value], &value, sizeof value);
        }
    });
    return result;
}

}  // namespace

std::string Collective::describe() const {
    return format("count=%zu type=%u op=%u root=%d", count, type, op, root);
}

void Collective::validate(int ranks) const {
    require(root >= 0 && root < ranks, ncclInvalidArgument, "the root is not a rank");
    require(op == ncclSum || op == ncclMax || op == ncclAvg, ncclInvalidArgument,
            "the double has only sum, max and avg");
    with_type(type, [](auto) {});
}

void Collective::check_buffers(int device, int rank, int ranks) const {
    const bool sends = kind != Kind::broadcast || rank == root;
    const Extent in{"the send buffer", send, sends ? send_bytes(*this, ranks) : 0};
    const Extent out{"the receive buffer", receive, receive_bytes(*this, ranks)};
    in.check(device);
    out.check(device);
    // In place, the smaller buffer is this rank's share of the larger.
    const size_t share = rank * share_bytes(*this);
    const char* from = static_cast<const char*>(send) + (kind == Kind::reduce_scatter ? share : 0);
    const char* to = static_cast<const char*>(receive) + (kind == Kind::all_gather ? share : 0);
    if (from != to) out.check_apart_from(in);
}

void Collective::spoil_result(int ranks) const {
    std::memset(receive, junk, receive_bytes(*this, ranks));
}

void compute(const std::vector<Collective>& parts) {
    const std::string result = combine(parts);
    for (size_t rank = 0; rank < parts.size(); ++rank) {
        const Collective& part = parts[rank];
        const size_t bytes = receive_bytes(part, parts.size());
        const size_t start = part.kind == Kind::reduce_scatter ? rank * bytes : 0;
        std::memcpy(part.receive, &result[start], bytes);
    }
}

}  // namespace standin
