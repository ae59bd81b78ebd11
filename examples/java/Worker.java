import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.Objects;
import org.postgresql.PGConnection;

/** Reserves stock for each message of the inbox `reservations`, and sends the result. See docs/workers.md. */
public final class Worker {
    private static final String JDBC_URL = Objects.requireNonNull(System.getenv("JDBC_URL"), "set JDBC_URL");
    private static final int POLL_SECONDS = Integer.parseInt(System.getenv().getOrDefault("POLL_SECONDS", "5"));

    private record Message(long id, int attempt, String messageId, String sku, String units) {}

    /** Too little stock is a result like any other. Only what cannot be handled throws. */
    private static void reserve(Connection db, Message message) throws SQLException {
        String sku = message.sku();
        int units = Integer.parseInt(message.units());
        int taken = execute(db, "update stock set units = units - ? where sku = ? and units >= ?", units, sku, units);
        String result = taken > 0 ? "reserved" : "refused";
        execute(db, "insert into reservations (message_id, sku, units, result) values (?, ?, ?, ?)",
                message.messageId(), sku, units, result);
        execute(db, """
                select postbox.send('stock-events',
                  json_build_object('reservation', ?, 'sku', ?, 'units', ?, 'result', ?), ordering_key => ?)""",
                message.messageId(), sku, units, result, sku);
    }

    /** Returns whether there was a message. */
    private static boolean handleNext(Connection db) throws SQLException {
        Message message = claim(db);
        if (message == null) {
            db.commit();
            return false;
        }
        try {
            reserve(db, message);
            execute(db, "select postbox.complete(?)", message.id());
            db.commit();
        } catch (SQLException | RuntimeException error) {
            System.err.println(message.messageId() + " failed: " + error);
            db.rollback();
            execute(db, "select postbox.fail(?, ?, ?)", message.id(), message.attempt(), error.toString());
            db.commit();
        }
        return true;
    }

    /** The JDK has no JSON parser, so the database picks out the fields. */
    private static Message claim(Connection db) throws SQLException {
        String sql = """
                select id, attempt, message_id, payload_json ->> 'sku', payload_json ->> 'units'
                from postbox.claim('reservations')""";
        try (PreparedStatement statement = db.prepareStatement(sql); ResultSet row = statement.executeQuery()) {
            return row.next()
                    ? new Message(row.getLong(1), row.getInt(2), row.getString(3), row.getString(4), row.getString(5))
                    : null;
        }
    }

    /** Returns the number of changed rows. */
    private static int execute(Connection db, String sql, Object... values) throws SQLException {
        try (PreparedStatement statement = db.prepareStatement(sql)) {
            for (int i = 0; i < values.length; i++) {
                statement.setObject(i + 1, values[i]);
            }
            statement.execute();
            return statement.getUpdateCount();
        }
    }

    private static void work() throws SQLException {
        try (Connection db = DriverManager.getConnection(JDBC_URL)) {
            execute(db, "listen postbox");
            db.setAutoCommit(false);
            while (true) {
                if (!handleNext(db)) {
                    // A notification that came during the claim is kept, and ends this wait at once.
                    db.unwrap(PGConnection.class).getNotifications(POLL_SECONDS * 1000);
                }
            }
        }
    }

    public static void main(String[] arguments) throws InterruptedException {
        while (true) {
            try {
                work();
            } catch (SQLException error) {
                System.err.println("reconnecting: " + error);
                Thread.sleep(1000);
            }
        }
    }
}
