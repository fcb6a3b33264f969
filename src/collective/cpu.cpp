#include <algorithm>

#include "collective/all_reduce.h"
#include "collective/exchange.h"

namespace wootz {

void cpu_all_reduce(Context& /*context*/, const AllReduceArgs& args) {
  const ExchangeParams params(args);
  with_float_type(args.sum.dtype, [&]<class T>() {
    constexpr int kCount = Exchange<T>::kCount;
    const int tokens = static_cast<int>(args.sum.shape[0]), width = static_cast<int>(args.sum.shape[1]);
    auto for_each_packet = [&](auto visit) {
      for (int token = 0; token < tokens; ++token) {
        for (int column = 0; column < width; column += kCount)
          visit(token, column, column * int{sizeof(T)}, std::min(kCount, width - column));
      }
    };
    Exchange<T> exchange(params);
    for_each_packet([&](int token, int column, int byte, int count) {
      std::array<T, kCount> part = {};
      std::copy_n(View<const T>(args.x).row(token) + column, count, part.begin());
      exchange.send(token, byte, bit_cast<remote::Packet>(part));
    });
    if (params.peers.two_shot)
      for_each_packet([&](int token, int, int byte, int) { exchange.reduce_share(token, byte); });
    for_each_packet([&](int token, int column, int byte, int count) {
      const auto total = bit_cast<std::array<T, kCount>>(exchange.receive(token, byte));
      T* sum = View<T>(args.sum).row(token) + column;
      const T* residual = args.residual ? View<const T>(args.residual).row(token) + column : nullptr;
      for (int i = 0; i < count; ++i) sum[i] = residual ? T(float(total[i]) + float(residual[i])) : total[i];
    });
    remote::store(args.peers.buffers[args.peers.rank], params.peers.round().count - Round::kStep);
    exchange.report();
    check_health(args.peers, exchange.failed());
  });
}

}  // namespace wootz
