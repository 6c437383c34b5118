// What a test suite commonly asks of Testcontainers. It ends by leaving everything running.
import { PostgreSqlContainer } from "@testcontainers/postgresql";
import pg from "pg";
import { GenericContainer, Network, Wait } from "testcontainers";

const network = await new Network().start();
const [database, web] = await Promise.all([
  new PostgreSqlContainer("testbed-lab/postgres").start(),
  new GenericContainer("testbed-lab/busybox")
    .withNetwork(network)
    .withNetworkAliases("web")
    .withExposedPorts(80)
    .withCopyContentToContainer([{ content: "hello", target: "/tmp/index.html" }])
    .withCommand(["httpd", "-f", "-h", "/tmp"])
    .withWaitStrategy(Wait.forHttp("/", 80))
    .start(),
]);

const client = new pg.Client(database.getConnectionUri());
await client.connect();
console.log("query:", (await client.query("select 6 * 7 as n")).rows[0].n);

const page = await fetch(`http://${web.getHost()}:${web.getMappedPort(80)}/`);
console.log("mapped port:", await page.text());

const peer = await new GenericContainer("testbed-lab/busybox")
  .withNetwork(network)
  .withCommand(["sh", "-c", "echo up; sleep 600"])
  .withWaitStrategy(Wait.forLogMessage("up"))
  .start();
console.log("alias:", (await peer.exec(["sh", "-c", "printf 'GET / HTTP/1.0\\r\\n\\r\\n' | nc web 80 | tail -n 1"])).output);
await peer.stop();

console.log("ready");
setInterval(() => {}, 1000);
