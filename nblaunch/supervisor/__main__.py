"""`python -m nblaunch.supervisor LOCK`, with an order as its input, detaches and supervises."""

from __future__ import annotations

import os
import sys


def main() -> None:
    lock, data = int(sys.argv[1]), sys.stdin.buffer.read()
    if os.fork():  # before the imports, which the launching cell need not wait for
        os._exit(0)
    os.set_inheritable(lock, False)

    from dataclasses import replace

    from nblaunch.supervisor.order import Order

    order = Order.loads(data)
    if not order.cold_because:
        from nblaunch.supervisor.warm import link

        answer = link.wait_and_offer(order, lock)
        if answer.taken:
            return
        order = replace(order, cold_because=answer.cold_because)

    from nblaunch.supervisor.loop import supervise

    supervise(order)


if __name__ == "__main__":
    main()
