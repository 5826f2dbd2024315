// The least that a gRPC server can take: grpc++ echoes each stream's messages, with no model, on one thread that polls.
//
//   echo ADDRESS
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/grpcpp.h>

#include <iostream>

// One call. It has one operation under way at a time, and is that operation's tag.
struct Call {
  enum { kAccepting, kReading, kWriting, kFinishing } state = kAccepting;
  grpc::GenericServerContext context;
  grpc::GenericServerAsyncReaderWriter stream{&context};
  grpc::ByteBuffer message;
};

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: echo ADDRESS\n";
    return 1;
  }
  grpc::AsyncGenericService service;
  grpc::ServerBuilder builder;
  builder.AddListeningPort(argv[1], grpc::InsecureServerCredentials());
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);  // as in ticktrim: it saves the pings
  builder.RegisterAsyncGenericService(&service);
  auto queue = builder.AddCompletionQueue();
  auto server = builder.BuildAndStart();
  if (!server) return 1;

  auto accept = [&] {
    auto* call = new Call;
    service.RequestCall(&call->context, &call->stream, queue.get(), queue.get(), call);
  };
  accept();
  while (true) {
    void* tag;
    bool ok;
    if (queue->AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC)) != queue->GOT_EVENT) continue;
    auto* call = static_cast<Call*>(tag);
    if (call->state == Call::kAccepting) accept();
    if (call->state == Call::kFinishing) {
      delete call;
    } else if (!ok || call->context.method() != "/plain.Plain/Stream") {
      call->state = Call::kFinishing;
      call->stream.Finish(ok ? grpc::Status(grpc::UNIMPLEMENTED, "") : grpc::Status::OK, call);
    } else if (call->state == Call::kReading) {
      call->state = Call::kWriting;
      call->stream.Write(call->message, call);
    } else {
      call->state = Call::kReading;
      call->stream.Read(&call->message, call);
    }
  }
}
