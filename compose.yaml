# postbox with its own PostgreSQL and RabbitMQ, for trying it out: docker compose up --build
# The passwords are public, so every port is published on 127.0.0.1 only.
name: postbox

services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: postbox
      POSTGRES_PASSWORD: postbox
    ports:
      - 127.0.0.1:5432:5432
    volumes:
      - postgres:/var/lib/postgresql

  rabbitmq:
    image: rabbitmq:4.2-management
    # RabbitMQ files its data under the host's name.
    hostname: rabbitmq
    environment:
      RABBITMQ_DEFAULT_USER: postbox
      RABBITMQ_DEFAULT_PASS: postbox
    ports:
      - 127.0.0.1:5672:5672
      - 127.0.0.1:15672:15672
    volumes:
      - rabbitmq:/var/lib/rabbitmq

  postbox:
    build: .
    # No health condition: postbox waits for both by itself. This order also stops it first, so that it can drain.
    depends_on: [postgres, rabbitmq]
    environment:
      DATABASE_URL: postgres://postbox:postbox@postgres/postbox
      AMQP_URL: amqp://postbox:postbox@rabbitmq
      ADMIN_TOKEN: postbox-local-token
    ports:
      - 127.0.0.1:9464:9464
      - 127.0.0.1:9465:9465
    volumes:
      - ./examples/compose/postbox.toml:/etc/postbox/postbox.toml:ro
    read_only: true
    cap_drop: [ALL]
    stop_grace_period: 15s

volumes:
  postgres:
  rabbitmq:
