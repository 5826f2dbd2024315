// The compiled open-loop client. It knows no protocol: it sends the bytes that load.py prepared, each when
// it is due, and records when each reply came. One thread polls without sleeping, as a trading client would.
//
//   load ADDRESS METHOD stream|unary IN_FLIGHT < plan > result
//
// plan:   i64 n, n due times in ns, i64 m, m × (i64 size, bytes). Call i sends message i mod m.
// result: n × (i64 ns from due to reply, i64 size, bytes).
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <chrono>
#include <iostream>
#include <string>
#include <vector>

enum Event : intptr_t { kStarted = 1, kWritten, kRead };

int64_t now_ns() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

int64_t read_number() {
  int64_t number = 0;
  std::cin.read(reinterpret_cast<char*>(&number), sizeof number);
  return number;
}

void write_number(int64_t number) { std::cout.write(reinterpret_cast<char*>(&number), sizeof number); }

[[noreturn]] void fail(const std::string& why) {
  std::cerr << "load: " << why << "\n";
  _Exit(1);
}

int main(int argc, char** argv) {
  if (argc != 5) fail("usage: load ADDRESS METHOD stream|unary IN_FLIGHT < plan > result");
  const std::string method = argv[2];
  const size_t most_in_flight = std::stoul(argv[4]);
  std::vector<int64_t> due_ns(read_number());
  for (auto& due : due_ns) due = read_number();
  std::vector<grpc::ByteBuffer> messages(read_number());
  for (auto& message : messages) {
    std::string bytes(read_number(), '\0');
    std::cin.read(bytes.data(), bytes.size());
    grpc::Slice slice(bytes);
    message = grpc::ByteBuffer(&slice, 1);
  }

  grpc::ChannelArguments options;
  options.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  options.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  auto channel = grpc::CreateCustomChannel(argv[1], grpc::InsecureChannelCredentials(), options);
  if (!channel->WaitForConnected(std::chrono::system_clock::now() + std::chrono::seconds(10))) fail("no server");
  grpc::GenericStub stub(channel);
  grpc::CompletionQueue queue;
  auto poll = [&]() -> intptr_t {
    void* tag;
    bool ok;
    if (queue.AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC)) != queue.GOT_EVENT) return 0;
    if (!ok) fail("the server ended the call");
    return reinterpret_cast<intptr_t>(tag);
  };
  auto tag = [](Event event) { return reinterpret_cast<void*>(event); };

  const size_t count = due_ns.size();
  std::vector<int64_t> round_trip_ns(count);
  std::vector<std::string> replies(count);
  grpc::ByteBuffer reply;
  const int64_t start_ns = now_ns() + 20'000'000;
  auto record = [&](size_t i) {
    round_trip_ns[i] = now_ns() - start_ns - due_ns[i];
    grpc::Slice slice;
    if (reply.DumpToSingleSlice(&slice).ok()) replies[i].assign(slice.begin(), slice.end());
  };

  grpc::ClientContext streaming;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
  if (std::string(argv[3]) == "stream") {
    stream = stub.PrepareCall(&streaming, method, &queue);
    stream->StartCall(tag(kStarted));
    while (poll() != kStarted) {}
    stream->Read(&reply, tag(kRead));
    bool writing = false;
    for (size_t sent = 0, answered = 0; answered < count;) {
      if (!writing && sent < count && sent - answered < most_in_flight && now_ns() >= start_ns + due_ns[sent]) {
        stream->Write(messages[sent++ % messages.size()], tag(kWritten));
        writing = true;
      }
      const auto event = poll();
      if (event == kWritten) writing = false;
      if (event == kRead) {
        record(answered++);
        stream->Read(&reply, tag(kRead));
      }
    }
  } else {
    for (size_t i = 0; i < count; ++i) {
      grpc::ClientContext context;
      grpc::Status status;
      while (now_ns() < start_ns + due_ns[i]) poll();
      auto call = stub.PrepareUnaryCall(&context, method, messages[i % messages.size()], &queue);
      call->StartCall();
      call->Finish(&reply, &status, tag(kRead));
      while (poll() != kRead) {}
      if (!status.ok()) fail(status.error_message());
      record(i);
    }
  }

  for (size_t i = 0; i < count; ++i) {
    write_number(round_trip_ns[i]);
    write_number(replies[i].size());
    std::cout << replies[i];
  }
  std::cout.flush();
  _Exit(0);  // a read is still pending, and nothing else needs closing
}
