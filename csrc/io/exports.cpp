#include <map>
#include <new>
#include <utility>

#include "core/constants.h"
#include "io/call.h"

TORCHEXT_CONSTANT(malformed, torchext::io::kMalformed);
TORCHEXT_CONSTANT(stream_failed, torchext::io::kStreamFailed);

namespace torchext::io {
namespace {

std::map<std::string_view, void (*)(Call&)>& readers() {
  static std::map<std::string_view, void (*)(Call&)> offered;
  return offered;
}

const Offer kRestart("restart", [](Call& call) { call.input().restart(call.amount()); });

const Offer kSkip("skip", [](Call& call) {
  call.input().forget_lines();
  call.input().skip(call.amount());
});

const Offer kFinish("finish", [](Call& call) { call.input().skip_blank(); });

const Offer kRestOfLine("rest_of_line",
                        [](Call& call) { call.give_text("text", call.input().rest_of_line()); });

}  // namespace

Offer::Offer(std::string_view name, void (*reader)(Call&)) { readers().emplace(name, reader); }

const Value* Call::argument(std::string_view name, int64_t type) const {
  const auto found = std::ranges::find_if(arguments_, [&](const Value& value) { return value.name == name; });
  if (found == arguments_.end()) return nullptr;
  require(found->type == type, "the argument ", name, " has the wrong type");
  return &*found;
}

std::optional<double> Call::number(std::string_view name) const {
  const Value* found = argument(name, kNumber);
  return found == nullptr ? std::nullopt : std::optional(found->number);
}

std::optional<bool> Call::flag(std::string_view name) const {
  const std::optional<double> found = number(name);
  return found ? std::optional(*found != 0) : std::nullopt;
}

void Call::give(const char* name, int64_t number) {
  results_.push_back({name, kNumber, static_cast<double>(number), nullptr, 0});
}

void Call::give_text(const char* name, std::string_view text) {
  texts_ += text;
  results_.push_back({name, kText, 0, nullptr, std::ssize(text)});
}

struct Parser {
  Parser(Exchange* shared, void (*pull)())
      : exchange(shared), call([shared, pull] {
          shared->piece_size = -1;
          pull();
          if (shared->piece_size < 0) throw StreamFailure();
          return std::string_view(shared->piece, static_cast<size_t>(shared->piece_size));
        }) {}

  Status run(const char* name, int64_t amount, std::span<const Value> arguments) noexcept {
    call.amount_ = amount;
    call.arguments_ = arguments;
    call.results_.clear();
    call.fills_.clear();
    call.texts_.clear();
    const Status status = attempt(name);
    exchange->place = status == kMalformed ? call.input_.place() : call.input_.next_place();
    exchange->message = message.c_str();
    const char* text = call.texts_.data();
    for (Value& result : call.results_) {
      if (result.type == kText) result.data = std::exchange(text, text + result.count);
    }
    exchange->results = call.results_.data();
    exchange->num_results = std::ssize(call.results_);
    return status;
  }

  Status attempt(const char* name) noexcept {
    try {
      try {
        const auto reader = readers().find(name);
        require(reader != readers().end(), "there is no reader called ", name);
        reader->second(call);
        return kDone;
      } catch (const std::invalid_argument& error) {
        message = error.what();
        return kMalformed;
      }
    } catch (const StreamFailure&) {
      return kStreamFailed;
    } catch (const std::exception&) {
      return kOutOfMemory;
    }
  }

  void take(void* const* arrays) {
    for (const auto& fill : call.fills_) fill(*arrays++);
    call.fills_.clear();
  }

  Exchange* exchange;
  Call call;
  std::string message;
};

extern "C" {

Parser* torchext_io_open(Exchange* exchange, void (*pull)()) {
  return new (std::nothrow) Parser(exchange, pull);
}

void torchext_io_close(Parser* parser) { delete parser; }

int torchext_io_call(Parser* parser, const char* reader, int64_t amount, const Value* arguments,
                     int64_t count) {
  return parser->run(reader, amount, {arguments, static_cast<size_t>(count)});
}

void torchext_io_take(Parser* parser, void* const* arrays) { parser->take(arrays); }

}  // extern "C"

}  // namespace torchext::io
