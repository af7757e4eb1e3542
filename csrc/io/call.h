// What a reader sees of a call from Python. A new format needs only a function and its `Offer`:
//
//   const Offer kWords("words", [](Call& call) {
//     auto& ids = call.state<std::vector<int32_t>>();
//     ...                      // reads call.input(), and reports bad input with `fail`
//     call.give("ids", ids);   // Python's parser.read("words")["ids"] is a tensor
//   });
#pragma once

#include <any>
#include <optional>
#include <span>

#include "io/exports.h"

namespace torchext::io {

class Call {
 public:
  explicit Call(Input::Pull pull) : input_(std::move(pull)) {}

  Input& input() { return input_; }
  // One number that changes from call to call, such as how far to go.
  int64_t amount() const { return amount_; }

  // An argument may be absent. An array then has no elements.
  std::optional<double> number(std::string_view name) const;
  std::optional<bool> flag(std::string_view name) const;
  template <class T>
  std::span<const T> array(std::string_view name) const {
    const Value* found = argument(name, kTypeOf<T>);
    if (found == nullptr) return {};
    return {static_cast<const T*>(found->data), static_cast<size_t>(found->count)};
  }

  // Lasts from call to call, until one asks for another type. So memory is used again, and results outlive
  // the function that gives them.
  template <class T>
  T& state() {
    T* kept = std::any_cast<T>(&state_);
    return kept != nullptr ? *kept : state_.emplace<T>();
  }

  void give(const char* name, int64_t number);
  void give_text(const char* name, std::string_view text);
  // An array that `fill(T*)` writes once Python has allocated it.
  template <class T, class Fill>
  void give(const char* name, size_t count, Fill fill) {
    results_.push_back({name, kTypeOf<T>, 0, nullptr, static_cast<int64_t>(count)});
    fills_.emplace_back([fill](void* array) { fill(static_cast<T*>(array)); });
  }
  // A large vector is emptied as it is taken, so that a huge object is never held twice.
  template <class T>
  void give(const char* name, std::vector<T>& values) {
    constexpr size_t kMostKeptBytes = 1 << 24;
    give<T>(name, values.size(), [&values](T* array) {
      std::ranges::copy(values, array);
      if (values.capacity() * sizeof(T) > kMostKeptBytes) values = std::vector<T>();
    });
  }

 private:
  friend struct Parser;

  const Value* argument(std::string_view name, int64_t type) const;

  Input input_;
  int64_t amount_ = 0;
  std::span<const Value> arguments_;
  std::any state_;
  std::vector<Value> results_;
  std::vector<std::function<void(void*)>> fills_;
  // The texts among the results, joined.
  std::string texts_;
};

// Makes a reader known to `torchext_io_call`.
struct Offer {
  Offer(std::string_view name, void (*reader)(Call&));
};

}  // namespace torchext::io
