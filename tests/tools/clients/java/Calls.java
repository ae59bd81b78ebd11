import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.time.OffsetDateTime;
import java.util.ArrayList;
import java.util.List;
import org.postgresql.util.PGobject;

/** The calls that the example worker does not make, in JDBC. test_driver_calls.py checks their effects. */
public final class Calls {
    private static final String SEND = """
            select postbox.send('stock-events', ?, message_id => ?, headers => ?, tenant => ?, message_type => ?,
                                correlation_id => ?, ordering_key => ?, deliver_at => ?)""";

    public static void main(String[] arguments) throws SQLException {
        try (Connection db = DriverManager.getConnection(System.getenv("JDBC_URL"))) {
            db.setAutoCommit(false);
            OffsetDateTime soon = OffsetDateTime.now().plusNanos(100_000_000);
            for (String type : List.of("string", "json", "jsonb")) {
                query(db, SEND, wrap(type, "{\"units\": 7}"), type, wrap(type, "{\"trace\": \"t-1\"}"), "acme",
                        "changed", "c-1", null, soon);
            }
            query(db, "select postbox.send_bytes('stock-events', ?, message_id => 'bytes', headers => ?)",
                    new byte[] {0, -1}, null);
            db.commit();

            for (Object seconds : List.of(3600, 3600.5)) {
                Object id = query(db, "select id from postbox.claim('reservations')").get(0);
                db.rollback();
                query(db, "select postbox.defer(?, ?, ?)", id, 1, seconds);
                db.commit();
            }

            List<Object> ids = query(db, "select id from postbox.claim(?, ?)", "reservations", 10);
            query(db, "select postbox.complete_all(?)", ids.stream().mapToLong(Long.class::cast).toArray());
            query(db, "select postbox.complete_all(?)", new long[0]);
            query(db, SEND, "{}", "later", null, null, null, null, null, OffsetDateTime.parse("2100-01-01T00:00Z"));
            db.commit();
        }
    }

    private static Object wrap(String type, String json) throws SQLException {
        PGobject typed = new PGobject();
        typed.setType(type);
        typed.setValue(json);
        return type.equals("string") ? json : typed;
    }

    /** Returns the first column. */
    private static List<Object> query(Connection db, String sql, Object... values) throws SQLException {
        try (PreparedStatement statement = db.prepareStatement(sql)) {
            for (int i = 0; i < values.length; i++) {
                statement.setObject(i + 1, values[i]);
            }
            List<Object> column = new ArrayList<>();
            ResultSet rows = statement.executeQuery();
            while (rows.next()) {
                column.add(rows.getObject(1));
            }
            return column;
        }
    }
}
