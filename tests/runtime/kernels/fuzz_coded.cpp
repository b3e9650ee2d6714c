// Damages coded streams at random. Under the sanitizers, the decoder must refuse or decode each.
// Usage: fuzz_coded ROUNDS STREAM_FILE...
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <random>
#include <stdexcept>

#include "coded.h"

namespace {

using Stream = std::vector<uint8_t>;

qt::Index stated_total(const Stream& stream) {
  qt::Index total = 0;
  for (size_t i = 0; i < 4 && i < stream.size(); ++i) total += qt::Index{stream[i]} << 8 * i;
  return total;
}

void damage(Stream& stream, std::mt19937& random) {
  if (stream.empty()) return;
  // The header and the tables come early, and are a small share of the bytes.
  const size_t reach = random() % 2 ? stream.size() : std::min<size_t>(stream.size(), 64);
  const size_t at = random() % reach, other = random() % reach;
  switch (random() % 7) {
    case 0: stream.resize(random() % stream.size()); break;
    case 1: stream.insert(stream.begin() + at, static_cast<uint8_t>(random())); break;
    case 2: stream[at] ^= 1 << random() % 8; break;
    case 3: stream[at] = random() % 2 ? 0 : 255; break;
    case 4: ++stream[at], --stream[other]; break;  // can move the border between two sections
    case 5: std::swap(stream[at], stream[other]); break;
    default: stream[at] = static_cast<uint8_t>(random());
  }
}

bool decodes(const Stream& stream, qt::Index total) {
  const Stream exact(stream);  // has no spare capacity to hide a read past the end
  try {
    const qt::FixedWeight weight = qt::decode_coded(exact.data(), exact.size(), 1, total);
    for (const uint8_t byte : weight.packed) {
      if (!weight.format->is_valid(byte)) std::abort();
    }
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

}  // namespace

int main(int count, char** arguments) {
  std::mt19937 random(0);
  long accepted = 0, refused = 0;
  for (int number = 2; number < count; ++number) {
    std::ifstream file(arguments[number], std::ios::binary);
    const Stream sound{std::istreambuf_iterator<char>(file), {}};
    if (!decodes(sound, stated_total(sound)))
      return std::printf("%s is refused\n", arguments[number]), 1;
    for (long round = std::atol(arguments[1]); round > 0; --round) {
      Stream stream = sound;
      for (int times = 1 + random() % 3; times > 0; --times) damage(stream, random);
      ++(decodes(stream, stated_total(random() % 2 ? sound : stream)) ? accepted : refused);
    }
  }
  std::printf("%ld damaged streams were decoded, and %ld refused\n", accepted, refused);
  return accepted && refused ? 0 : 1;
}
