import java.util.HashMap;
import java.util.Map;
import java.util.function.UnaryOperator;
import org.springframework.jdbc.core.JdbcTemplate;
import org.springframework.jdbc.datasource.DataSourceTransactionManager;
import org.springframework.jdbc.datasource.DriverManagerDataSource;
import org.springframework.transaction.support.TransactionTemplate;

/** Runs handleNext until the inbox is empty. test_framework_blocks.py puts that method in. */
public final class WithSpring {
    // handleNext

    public static void main(String[] arguments) {
        var source = new DriverManagerDataSource(System.getenv("JDBC_URL"));
        var jdbc = new JdbcTemplate(source);
        var transaction = new TransactionTemplate(new DataSourceTransactionManager(source));
        UnaryOperator<String> reserve = order -> {
            int units = jdbc.queryForObject("select (?::json ->> 'units')::int", Integer.class, order);
            jdbc.update("update stock set units = units - ? where sku = ?::json ->> 'sku'", units, order);
            if (units < 0) {
                throw new IllegalArgumentException("negative units");
            }
            return order;
        };
        while (new WithSpring().handleNext(transaction, jdbc, reserve)) {}
    }
}
