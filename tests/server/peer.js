// A stock grpc-js client: node peer.js PROTO ADDRESS < rows.json. Prints what it was told, as JSON.
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const [proto, address] = process.argv.slice(2);
const rows = JSON.parse(require("fs").readFileSync(0));
const { SignalService } = grpc.loadPackageDefinition(loader.loadSync(proto)).ticktrim.v1;
const options = { "grpc.enable_http_proxy": 0, "grpc.default_compression_algorithm": grpc.compressionAlgorithms.gzip };
const client = new SignalService(address, grpc.credentials.createInsecure(), options);

const signals = [];
const stream = client.Stream();
stream.on("data", (reply) => reply.signal && signals.push(reply.signal));
stream.on("end", () =>
  client.Describe({}, (_, description) =>
    client.Predict({ floats: [1] }, (error) => {
      console.log(JSON.stringify({ signals, name: description.name, code: error.code, details: error.details }));
      client.close();
    }),
  ),
);
rows.forEach((floats) => stream.write({ symbol: "A", floats }));
stream.end();
