// Zeroed memory straight from the system: it costs nothing until touched, and all of it goes back.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <new>
#include <utility>

namespace chairlift {

// For the whole pages within these bytes.
inline void advise(const void* data, size_t bytes, int advice) {
  const uintptr_t page = sysconf(_SC_PAGESIZE), address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (address + page - 1) & -page, end = (address + bytes) & -page;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, advice);
}

// Gives back a block's memory. Its pool does without new huge pages, which would fill the hole.
inline void discard(char* pool, size_t blocks, size_t block_bytes, size_t block) {
#ifdef MADV_NOHUGEPAGE
  advise(pool, blocks * block_bytes, MADV_NOHUGEPAGE);
#endif
  advise(pool + block * block_bytes, block_bytes, MADV_DONTNEED);
}

// Starts reading the part of a mapped file that holds these bytes.
inline void read_ahead(const void* data, size_t bytes) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(data),
                  first = address & -sysconf(_SC_PAGESIZE);
  madvise(reinterpret_cast<void*>(first), address + bytes - first, MADV_WILLNEED);
}

class Pages {
 public:
  Pages() = default;

  // Sanitizers watch only the heap, so under them the memory comes from there.
  explicit Pages(size_t bytes) : size_(bytes) {
    if (bytes == 0) return;
    if (bytes > SIZE_MAX / 2) throw std::bad_alloc();
#ifdef __SANITIZE_ADDRESS__
    data_ = mapping_ = new char[bytes]();
#else
    void* mapping = mmap(nullptr, bytes + kHuge, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    mapping_ = static_cast<char*>(mapping);
    data_ = mapping_ + (-reinterpret_cast<uintptr_t>(mapping) & (kHuge - 1));
#ifdef MADV_HUGEPAGE
    madvise(data_, bytes, MADV_HUGEPAGE);
#endif
#endif
  }

  Pages(Pages&& other) noexcept { *this = std::move(other); }

  Pages& operator=(Pages&& other) noexcept {
    std::swap(mapping_, other.mapping_);
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }

  ~Pages() {
#ifdef __SANITIZE_ADDRESS__
    delete[] mapping_;
#else
    if (mapping_) munmap(mapping_, size_ + kHuge);
#endif
  }

  char* data() const { return data_; }
  size_t size() const { return size_; }

  // Makes room for `bytes`, dropping the contents if it has to grow.
  void reserve(size_t bytes) {
    if (bytes > size_) *this = Pages(bytes);
  }

 private:
  static constexpr size_t kHuge = size_t{2} << 20;
  char* mapping_ = nullptr;
  char* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace chairlift
