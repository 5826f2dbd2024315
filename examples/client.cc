// Reads ticks from standard input, one a line, and prints the signal for each.
//
//   make examples
//   build/examples/client 127.0.0.1:50051 < ticks.txt
#include <grpcpp/grpcpp.h>

#include <iostream>
#include <sstream>
#include <string>

#include "signals.grpc.pb.h"

namespace v1 = ticktrim::v1;

int fail(const grpc::Status& status) {
  std::cerr << "client: " << status.error_message() << "\n";
  return 1;
}

int main(int argc, char** argv) {
  auto channel = grpc::CreateChannel(argc > 1 ? argv[1] : "127.0.0.1:50051", grpc::InsecureChannelCredentials());
  auto stub = v1::SignalService::NewStub(channel);

  v1::Description model;
  grpc::ClientContext describing;
  describing.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(5));
  if (auto status = stub->Describe(&describing, {}, &model); !status.ok()) return fail(status);
  const bool doubles = model.dtype() == "float64";  // a model that reads raw prices

  grpc::ClientContext streaming;
  auto stream = stub->Stream(&streaming);
  v1::Tick tick;
  v1::Reply reply;
  std::cout.precision(9);
  for (std::string line; std::getline(std::cin, line);) {
    tick.Clear();
    tick.set_symbol("example");
    std::istringstream values(line);
    for (double value; values >> value;) doubles ? tick.add_doubles(value) : tick.add_floats(value);
    if (!stream->Write(tick) || !stream->Read(&reply)) {
      std::cerr << "client: the server ended the stream\n";
      return fail(stream->Finish());
    }

    if (reply.status() == v1::STATUS_OK) {
      for (float value : reply.signal()) std::cout << value << " ";
    } else if (reply.status() == v1::STATUS_WARMING_UP) {
      std::cout << "warming up";
    } else {
      std::cout << "error: " << reply.error().message();
    }
    std::cout << std::endl;
  }
  stream->WritesDone();
  auto status = stream->Finish();
  return status.ok() ? 0 : fail(status);
}
