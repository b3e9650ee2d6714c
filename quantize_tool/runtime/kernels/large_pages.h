// Memory for weights that are read from end to end at every run.
#pragma once

#include <memory>

#include "formats.h"

namespace qt {

// Zeros, aligned to a line. With pages of 4 KiB the processor would look up an address every few
// hundred cycles. So on Linux, layers that are loaded one after another share large pages.
std::shared_ptr<uint8_t> on_large_pages(Index bytes);

}  // namespace qt
